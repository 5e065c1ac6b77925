"""One reader for each kind of file, shared by every command.

Releases read private rows with these, so no row may change how another is read: a neighbouring
dataset must differ in one row after reading, as it did before. Where a file is ambiguous, a reader
refuses it and names the flag that settles it. The exceptions serve studies alone, and say so:
`records.ExportedCsv`, `tables`, `images.common_layout` and `tfds`.

A CSV file goes from `files` (bytes) through `text` (lines) and `records` (rows) to `delimited` (a
`Table` of text). `workbooks` turns a sheet into such lines, `frames` a DataFrame into such a table,
and `sources` picks among them. `columns` then finds the numbers and dates, by the rules in `cells`.
"""
