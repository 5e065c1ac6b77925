"""IMDb reviews, and the same reviews as crowd workers edited them to the opposite sentiment."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import assembly, from_tables
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset
from dpshift.data.options import LAYOUT, TEXT_ENCODING, DataOptions
from dpshift.data.readers import files
from dpshift.data.readers.delimited import Dialect, Table
from dpshift.data.readers.tables import JoinedTables

OPTIONS: dict[str, Any] = {
    "label": "sentiment",
    "classes": ("negative", "positive"),
    "text": ("text",),
    "domain": "version",
    "train_domains": ("original",),
    "test_domains": ("edited",),
    "test_fraction": 0.4,  # the official 488 test reviews leave an interval too wide
}
_PARTS = ("train", "dev", "test")
_REPOSITORY = "counterfactually-augmented-data"
_FOLDERS = (
    f"{_REPOSITORY}/sentiment",
    f"{_REPOSITORY}-master/sentiment",
    "imdb_edited",
    "sentiment",
)
# Originals whose cosine is higher are one review, posted twice or updated.
_REPEAT = 0.65
_ABOUT = (
    "The shifted set holds the test reviews as crowd workers edited them, to the opposite "
    "sentiment. No edit is trained on."
)


def find(folder: Path | None) -> list[Path]:
    """Returns the files of the three official parts: the originals', and then the edits'."""
    return [
        files.locate(
            folder, _FOLDERS, f"{kind}/{part}.tsv", f"{kind}_{part}.tsv", f"{kind}_{part}.tsv.gz"
        )
        for kind in ("orig", "new")
        for part in _PARTS
    ]


def load(folder: Path, options: DataOptions) -> Dataset:
    """Divides the reviews anew. Row i of the shifted set is the edit of test row i."""
    originals, edits, is_first = _pairs(find(folder), options.dialect)
    rng, reviews = np.random.default_rng(options.seed), np.arange(len(is_first))
    is_test = assembly.held_out(rng, reviews, options.test_fraction)
    tables = [
        _with_version(table, version)
        for rows, is_kept, version in (
            (originals, is_first, "original"),
            (edits, is_first & is_test, "edited"),
        )
        for table in rows.subset(is_kept).tables
    ]
    roles = np.where(is_test, assembly.TEST, assembly.TRAIN)
    roles = np.concatenate([roles[is_first], roles[is_first & is_test]])
    dataset = from_tables.from_joined("imdb_edited", JoinedTables(tables), options, roles=roles)
    return dataclasses.replace(dataset, about=f"{_ABOUT} {dataset.about}")


def _pairs(paths: list[Path], dialect: Dialect) -> tuple[JoinedTables, JoinedTables, np.ndarray]:
    """Returns the originals, their edits in the same order, and which repeat no earlier review."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    tables = JoinedTables.read(paths, ("sentiment", "text"), dialect).tables
    originals = JoinedTables(tables[: len(_PARTS)])
    words = TfidfVectorizer(stop_words="english", dtype=np.float32)
    with files.decoding(paths[0]):
        vectors = words.fit_transform(originals.cells("text"))
    starts, edits = np.cumsum([0, *originals.sizes]), []
    for part, edited in enumerate(tables[len(_PARTS) :]):
        cosines = (
            vectors[starts[part] : starts[part + 1]] @ words.transform(edited.columns["text"]).T
        )
        edits.append(_matched(tables[part], edited, cosines.toarray()))
    is_repeat = np.triu((vectors @ vectors.T).toarray() > _REPEAT, 1).any(axis=0)
    return originals, JoinedTables(edits), ~is_repeat


def _matched(originals: Table, edits: Table, cosines: np.ndarray) -> Table:
    """Puts the edits in the originals' order. The files have no ids, and are sorted differently."""
    fix = "get both files again"
    if cosines.shape[0] != cosines.shape[1]:
        raise DpshiftError(
            f"{originals.path} has {cosines.shape[0]:,} reviews, but {edits.path} has "
            f"{cosines.shape[1]:,} edits; {fix}"
        )
    nearest = cosines.argmax(axis=1)
    was, now = (
        JoinedTables([table]).one_of("sentiment", ["negative"], ["positive"])
        for table in (originals, edits)
    )
    is_unmatched = (np.bincount(nearest)[nearest] > 1) | (was == now[nearest])
    if is_unmatched.any():
        raise DpshiftError(
            f"{originals.place(int(is_unmatched.argmax()), 'text')} has no edit of its own with "
            f"the opposite sentiment in {edits.path}; {fix}"
        )
    columns = {name: cells[nearest] for name, cells in edits.columns.items()}
    return dataclasses.replace(edits, columns=columns, line_numbers=edits.line_numbers[nearest])


def _with_version(table: Table, version: str) -> Table:
    columns = {name: table.columns[name] for name in ("sentiment", "text")}
    columns["version"] = np.full(len(table.line_numbers), version, object)
    return dataclasses.replace(table, columns=columns)


BENCHMARKS = {
    "imdb_edited": Benchmark(
        "film reviews, and their edits to the opposite sentiment",
        load,
        find,
        reads=("test_fraction", *TEXT_ENCODING, *LAYOUT),
        presets=OPTIONS,
        by_hand=f"in the data folder, git clone https://github.com/acmi-lab/{_REPOSITORY}",
    )
}
