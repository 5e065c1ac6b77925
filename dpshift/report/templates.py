"""The templates of the pages, in which users' text stays text."""

import jinja2


def environment() -> jinja2.Environment:
    """Returns a loader of this package's templates that escapes every value."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("dpshift.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
