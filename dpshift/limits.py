"""How large an input may be. An environment variable raises each limit; see docs/limits.md."""

import os
from pathlib import Path
from typing import NamedTuple

from dpshift import checks
from dpshift.checks import DpshiftError


class Limit(NamedTuple):
    """At most `default` of `unit`, unless the environment's `variable` gives another number."""

    variable: str
    default: int
    unit: str
    fix: str

    @property
    def most(self) -> int:
        """The limit in force."""
        given = os.environ.get(self.variable) or self.default
        return checks.integer(self.variable, checks.parse_number(given), at_least=1)

    def check(self, subject: object, size: int, verb: str = "has") -> None:
        """Refuses a `size` over the limit, in a sentence that starts with the subject and verb."""
        if size > self.most:
            raise DpshiftError(
                f"{subject} {verb} {size:,} {self.unit}, over the limit of {self.most:,}; "
                f"{self.fix}, or set {self.variable} higher"
            )

    def check_file(self, path: Path) -> None:
        """Refuses a file of more bytes than the limit."""
        self.check(path, path.stat().st_size)


FILE_BYTES = Limit("DPSHIFT_MAX_FILE_BYTES", 4 * 10**9, "bytes", "keep fewer rows or columns")
LINE_BYTES = Limit(
    "DPSHIFT_MAX_LINE_BYTES", 64 * 10**6, "bytes", "look for lost line breaks or an open quote"
)
ROWS = Limit("DPSHIFT_MAX_ROWS", 10**8, "rows", "keep a sample of them")
COLUMNS = Limit("DPSHIFT_MAX_COLUMNS", 2 * 10**6, "columns", "keep only those that you need")
CELLS = Limit("DPSHIFT_MAX_CELLS", 2 * 10**9, "cells", "keep fewer rows or columns")
INPUTS = Limit(
    "DPSHIFT_MAX_INPUTS", 5 * 10**6, "inputs", "add columns to data.drop, lower data.vocabulary"
)
SCORES = Limit(
    "DPSHIFT_MAX_SCORES", 10**8, "scores (rows times classes)", "merge classes or keep fewer rows"
)
WEIGHTS = Limit("DPSHIFT_MAX_WEIGHTS", 5 * 10**6, "weights", "merge classes or drop columns")
ROW_VALUES = Limit("DPSHIFT_MAX_ROW_VALUES", 10**8, "values", "save smaller examples")
IMAGE_PIXELS = Limit("DPSHIFT_MAX_IMAGE_PIXELS", 3 * 10**8, "pixels", "scale it down or remove it")
IMAGE_SIDE = Limit("DPSHIFT_MAX_IMAGE_SIDE", 4096, "pixels a side", "choose a smaller size")
GROUPS = Limit("DPSHIFT_MAX_GROUPS", 200, "groups", "change data.groups or data.min_group_rows")
DOMAINS = Limit("DPSHIFT_MAX_DOMAINS", 100, "other domains", "list data.test_domains")
CONFIG_BYTES = Limit("DPSHIFT_MAX_CONFIG_BYTES", 10**8, "bytes", "check that it is the right file")
DOWNLOAD_BYTES = Limit("DPSHIFT_MAX_DOWNLOAD_BYTES", 2 * 10**10, "bytes", "fetch it by hand")
RUNS = Limit("DPSHIFT_MAX_RUNS", 500_000, "runs", "try fewer settings or seeds")
LIST_LENGTH = Limit("DPSHIFT_MAX_LIST_LENGTH", 10_000, "values", "list fewer")


def check_runs(count: int) -> None:
    """Refuses a study of too many runs. Call it before any of them is planned."""
    RUNS.check("the study", count)


def check_list(name: str, length: int) -> None:
    """Refuses a setting whose list or range is too long. Call it before that is copied."""
    LIST_LENGTH.check(name, length)
