"""A database's CSV export, a row at a time, for tables too large to hold."""

import csv
import gzip
import io
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import files, records
from dpshift.data.cells import fold
from dpshift.data.status import Status
from dpshift.data.text import decoded_lines, wide_encoding

_DELIMITERS = ",;\t|"
_BLOCK = 2**16


class StreamedCsv:
    """Iterating gives each row's cells in the wanted columns, whose names are folded."""

    def __init__(self, path: Path, *wanted: str) -> None:
        self.path, self._wanted, self.line = path, wanted, 0
        self._unended = 0  # characters that have been read since a row last ended

    def error(self, problem: str) -> DpshiftError:
        return DpshiftError(f"{self.path}: line {self.line} {problem}; get the original file again")

    def time(self, cell: str) -> datetime:
        try:
            return datetime.fromisoformat(cell.strip()).replace(tzinfo=None)
        except ValueError as error:
            raise self.error(f"has {cell[:30]!r}, not a time like 2101-10-20 19:08:00") from error

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        status = Status(f"reading {self.path}", self.path.stat().st_size)
        with self.path.open("rb") as raw:
            try:
                unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                # Latin-1 keeps each byte as it is, and only finds the lines.
                wide = wide_encoding(unpacked.peek(4))
                with io.TextIOWrapper(unpacked, wide or "latin-1", newline="") as text:
                    lines = itertools.chain.from_iterable(self._blocks(text, bool(wide)))
                    for count, cells in enumerate(self._rows(lines)):
                        if count % 4096 == 0:
                            status.show(raw.tell())
                        yield cells
            except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error, UnicodeError) as error:
                raise files.damaged(self.path, f"after line {self.line}: {error}") from error

    def _blocks(self, text: IO[str], is_decoded: bool) -> Iterator[Iterable[str]]:
        """Whole lines, up to one without end or a quoted cell without end."""
        most = limits.LINE_BYTES.most
        while block := text.read(_BLOCK):
            rest = text.readline(most + 1)
            where = f"{self.path}: the row after line {self.line}"
            limits.LINE_BYTES.check(where, max(len(rest), self._unended), "has at least")
            self._unended += len(block) + len(rest)
            if is_decoded or (block + rest).isascii():
                yield io.StringIO(block + rest, "")
            else:
                yield (f"{line}\n" for line in decoded_lines((block + rest).encode("latin-1")))

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[str, ...]]:
        first = next(lines, "")
        delimiter = max(_DELIMITERS, key=first.count)
        limits.COLUMNS.check(self.path, first.count(delimiter) + 1)
        header = [fold(name) for name in records.split(first.rstrip("\r\n"), delimiter)]
        if missing := [name for name in self._wanted if name not in header]:
            raise DpshiftError(
                f"{self.path}: its first line names no column {missing[0]!r}; get the original "
                "file again"
            )
        chosen = operator.itemgetter(*map(header.index, self._wanted))
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        for cells in rows:
            self.line, self._unended = rows.line_num + 1, 0
            if any(map(str.strip, cells)):
                if len(cells) != len(header):
                    raise self.error(f"has {len(cells)} cells for {len(header)} columns")
                yield chosen(cells)
