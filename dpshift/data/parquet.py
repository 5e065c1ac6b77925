"""A Parquet file, or a folder of them, as an Arrow table. Its size is checked first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpshift import limits


def read(path: Path) -> Any:
    from pyarrow import parquet  # slow to import

    parts = parquet.ParquetDataset(path).files if path.is_dir() else [path]
    footers = [parquet.read_metadata(part) for part in parts]
    _check_footers(path, footers)
    # Text is read as a dictionary, since a long cell that repeats is stored only once.
    texts = [field.name for field in footers[0].schema.to_arrow_schema() if _is_text(field.type)]
    if path.is_dir():
        table = parquet.read_table(path, read_dictionary=texts)
    else:
        table = parquet.ParquetFile(path, read_dictionary=texts).read()
    table.validate(full=True)  # Arrow trusts a dictionary's indices
    limits.FILE_BYTES.check(path, sum(map(_text_bytes, table.columns)), "unpacks to")
    return table


def _check_footers(path: Path, footers: Sequence[Any]) -> None:
    columns = max(footer.num_columns for footer in footers)
    limits.COLUMNS.check(path, columns)
    groups = [footer.row_group(i) for footer in footers for i in range(footer.num_row_groups)]
    rows = sum(group.num_rows for group in groups)
    limits.ROWS.check(path, rows)
    limits.CELLS.check(path, rows * columns)
    limits.FILE_BYTES.check(path, sum(group.total_byte_size for group in groups), "unpacks to")


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def _text_bytes(column: Any) -> int:
    import pyarrow as pa
    from pyarrow import compute

    if not pa.types.is_dictionary(column.type) or not _is_text(column.type.value_type):
        return 0
    lengths = (compute.binary_length(c.dictionary).take(c.indices) for c in column.chunks)
    return sum(compute.sum(part).as_py() or 0 for part in lengths)
