"""Incomes in NIST's excerpts of the American Community Survey, by state and year."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import from_tables
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset
from dpshift.data.options import LAYOUT, TABLE, DataOptions
from dpshift.data.readers import files
from dpshift.data.readers.cells import fold
from dpshift.data.readers.delimited import Table
from dpshift.data.readers.tables import JoinedTables

OPTIONS: dict[str, Any] = {
    "label": "income",
    "classes": ("at most 50K", "over 50K"),
    "groups": ("sex",),
    "domain": "state",
    "train_domains": ("Massachusetts",),
    "test_domains": ("Texas",),
    "drop": ("state", "year", "puma", "pwgtp", "wgtp"),  # where and when, and sampling weights
    "categorical": (
        *("msp", "hisp", "rac1p", "housing_type", "own_rent", "indp", "indp_cat", "edu"),
        *("noc", "npf", "dvet", "drem", "dphy", "deye", "dear"),
    ),
}
_STATES = {"ma": "Massachusetts", "tx": "Texas", "national": "national"}
_SAMPLES = tuple(itertools.product(_STATES, ("2018", "2019")))
# The usual task on this survey: people over 16 who have some income.
_OVER_AGE, _OVER_INCOME, _HIGH_INCOME = 16, 100, 50_000
# These give the label away. They are removed here, since a user's data.drop replaces the preset's.
_FROM_INCOME = ("pincp", "pincp_decile", "povpip")
_SEXES = ("male", "female")
_EXCERPTS = "BenchmarkData/ACSDataExcerpts"
# NIST has renamed the folder between releases, and any may be in a copy of its repository.
_NIST_FOLDERS = (
    _EXCERPTS,
    "ACSDataExcerpts",
    "nist diverse communities data excerpts",
    "diverse_communities_data_excerpts",
)
_FOLDERS = (
    "acs",
    ".",
    *(f"{copy}/{name}" for copy in (".", "SDNist", "SDNist-main") for name in _NIST_FOLDERS),
)
_COMMIT = "ac77a7f0ed1431c9daed476c55324f94a6ab264c"
_NIST = f"https://github.com/usnistgov/SDNist/raw/{_COMMIT}/{_EXCERPTS}"
# Those of the repository's Git LFS pointers.
_CHECKSUMS = {
    "ma2018.csv": "36efe30faec9c83b60317927f762db745241a856353205f8b5a47facab40980e",
    "ma2019.csv": "4f1e49c938674f6f623a86f6abef75c6c466012cc9296df21c3d678fb08ad0b0",
    "tx2018.csv": "cbf30c199759c325592d1e154d004ec570c33c1603ae2b62535d1004448f5f3d",
    "tx2019.csv": "33b17bc20ea97c7b1752e1d42cd90dbd1b368700c88ea4273b0b95466e9a579f",
    "national2018.csv": "c183f88255b95dfd5715a093b83869958c10d1fe776ea53d7e095bfc417b93f9",
    "national2019.csv": "b49ba83e18472b6b76438bb511a01668bdbe2c1ace54521614a32edcc748f79a",
}
_ABOUT = (
    f"A row is a person over {_OVER_AGE} with an income over {_OVER_INCOME} dollars, in NIST's "
    "excerpts of the American Community Survey of 2018 and 2019."
)


def find(folder: Path | None) -> list[Path]:
    """Returns the file of each state and year, which may lie in a folder named for the state."""
    paths = []
    for state, year in _SAMPLES:
        places = [f"{f}{below}" for f in _FOLDERS for below in ("", f"/{_STATES[state].lower()}")]
        paths.append(files.locate(folder, places, f"{state}{year}.csv", f"{state}{year}.csv.gz"))
        _refuse_pointer(paths[-1])
    return paths


def load(folder: Path, options: DataOptions) -> Dataset:
    """Joins the six files, and reads them as any other table."""
    written = JoinedTables.read(find(folder), ("agep", "sex", "pincp"), options.dialect)
    tables = [
        _people(table, _STATES[state], year)
        for table, (state, year) in zip(written.tables, _SAMPLES, strict=True)
    ]
    dataset = from_tables.from_joined("census", JoinedTables(tables), options)
    return dataclasses.replace(dataset, about=f"{_ABOUT} {dataset.about}")


def _people(table: Table, state: str, year: str) -> Table:
    """Keeps one file's rows that the task is about, and adds their label, state and year."""
    rows = JoinedTables([table])
    numbers = rows.numbers(["agep", "pincp"])
    for name, values in numbers.items():
        # N is NIST's "not applicable": children are not asked their income.
        for row in np.flatnonzero(np.isnan(values)).tolist():
            if fold(table.columns[name][row]) != "n":
                raise DpshiftError(
                    f"{table.quote(row, name)}, not a number or N; get the file again"
                )
    is_kept = (numbers["agep"] > _OVER_AGE) & (numbers["pincp"] > _OVER_INCOME)
    if not is_kept.any():
        raise DpshiftError(f"{table.path} has no adult with an income; get the whole file")
    rows, is_high = rows.subset(is_kept), numbers["pincp"][is_kept] > _HIGH_INCOME
    added = {
        "income": np.array(OPTIONS["classes"], object)[is_high.astype(int)],
        "sex": np.array(_SEXES, object)[rows.one_of("sex", ["1"], ["2"])],
        "state": np.full(len(is_high), state, object),
        "year": np.full(len(is_high), year, object),
    }
    (kept,) = rows.tables
    columns = {name: cells for name, cells in kept.columns.items() if name not in _FROM_INCOME}
    return dataclasses.replace(kept, columns=columns | added)


def _refuse_pointer(path: Path) -> None:
    """Refuses the stub that a clone without Git LFS holds in place of a file."""
    stub = b"version https://git-lfs"
    with path.open("rb") as file:
        if file.read(len(stub)) == stub:
            raise DpshiftError(
                f"{path} is a Git LFS pointer, not the table; run `git lfs pull` in that clone, or "
                "`dpshift datasets --download census`"
            )


def _download(state: str, year: str) -> Download:
    name = f"{state}{year}.csv"
    return Download(f"{_NIST}/{_STATES[state].lower()}/{name}", "acs", {name: _CHECKSUMS[name]})


BENCHMARKS = {
    "census": Benchmark(
        "incomes in the American Community Survey, by state and year",
        load,
        find,
        reads=(*TABLE, *LAYOUT),
        presets=OPTIONS,
        downloads=tuple(itertools.starmap(_download, _SAMPLES)),
    )
}
