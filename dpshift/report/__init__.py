"""From stored results to tables, figures and one HTML page.

`shift` and `margin` choose the tables and figures of a study. `sections` adds the title and the
warnings, `page` renders the sections as HTML, and `exports` writes each table and figure to files.
"""
