"""Adult, Diabetes-130 and the sentiment sentences, from the UCI repository.

For a shift study each is a table like a user's, with preset options. The `*_features` functions
give the fixed features of the margin experiments instead. Those are not private: the lists of
categories come from the training rows.
"""

import bisect
import functools
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpshift.data import from_tables
from dpshift.data.assembly import held_out
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset, Split
from dpshift.data.options import LAYOUT, TABLE, DataOptions
from dpshift.data.readers import files
from dpshift.data.readers.delimited import read_table

ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
OPTIONS: dict[str, dict[str, Any]] = {
    "adult": {
        "columns": ADULT_COLUMNS,
        "label": "income",
        "classes": ("at most 50K: <=50K", "over 50K: >50K"),
        "groups": ("sex",),
        "domain": "workclass",
        "train_domains": ("Private",),
        "test_domains": (
            "government: Federal-gov|State-gov|Local-gov",
            "self-employed: Self-emp-inc|Self-emp-not-inc",
        ),
        "drop": ("fnlwgt",),  # the survey's sampling weight
        "numeric": ("age", "education-num", "capital-gain", "capital-loss", "hours-per-week"),
    },
    "diabetes130": {
        "label": "readmitted",
        "classes": ("later or never: NO|>30", "readmitted within 30 days: <30"),
        "groups": ("gender",),
        "min_group_rows": 10,
        "domain": "admission_source_id",
        "train_domains": ("emergency room: 7",),
        "test_domains": ("referral: 1|2|3", "transfer: 4|5|6|10|22|25"),
        "unit": "patient_nbr",
        "drop": ("encounter_id",),
        "exclude": ("discharge_disposition_id: 11|13|14|19|20",),  # died, or went to a hospice
        "categorical": (
            "admission_type_id",
            "discharge_disposition_id",
            "diag_1",
            "diag_2",
            "diag_3",
        ),
        "numeric": (
            *("time_in_hospital", "num_lab_procedures", "num_procedures", "num_medications"),
            *("number_outpatient", "number_emergency", "number_inpatient", "number_diagnoses"),
        ),
    },
    "sentiment": {
        "columns": ("sentence", "label"),
        "delimiter": "tab",
        "quoting": "none",
        "label": "label",
        "classes": ("negative: 0", "positive: 1"),
        "text": ("sentence",),
        "domain": from_tables.FILE,
        "train_domains": ("amazon: amazon_cells_labelled",),
        "test_domains": ("imdb: imdb_labelled", "yelp: yelp_labelled"),
    },
}
_FILES = {
    "adult": (["adult"], ["adult.data", "adult.test"]),
    "diabetes130": (["diabetes130", "dataset_diabetes"], ["diabetic_data.csv"]),
    "sentiment": (
        ["sentiment_sentences", "sentiment labelled sentences"],
        [f"{site}_labelled.txt" for site in ("amazon_cells", "imdb", "yelp")],
    ),
}
_UCI = "https://archive.ics.uci.edu/static/public"
_DOWNLOADS = {
    "adult": Download(
        f"{_UCI}/2/adult.zip",
        "adult",
        {
            "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
            "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
        },
    ),
    "diabetes130": Download(
        f"{_UCI}/296/diabetes+130-us+hospitals+for+years+1999-2008.zip",
        "diabetes130",
        {"diabetic_data.csv": "0689e7ec031237dc63031b938805c48377748761a3b26acab621567afa24df97"},
    ),
    "sentiment": Download(
        f"{_UCI}/331/sentiment+labelled+sentences.zip",
        "sentiment_sentences",
        {
            f"{site}_labelled.txt": checksum
            for site, checksum in (
                (
                    "amazon_cells",
                    "47003fc0a0d4840b00e96e715b6189bad09e7443a3da41c4cbe12ffc79f86ae3",
                ),
                ("imdb", "aef2e49e3da25714d61175e3a6e68eeef74a20a2f914318dc3be9947ea86512d"),
                ("yelp", "c76468b7b5c6e56a0804d728345c5f84aa2142ddb214420f61cc9cfd4c00d2ea"),
            )
        },
    ),
}


def find(name: str, folder: Path | None) -> list[Path]:
    """Returns the files of one of the three datasets."""
    subfolders, names = _FILES[name]
    return [files.locate(folder, subfolders, file, f"{file}.gz") for file in names]


def load(name: str, folder: Path, options: DataOptions) -> Dataset:
    """Reads a dataset for a shift study. Only Adult has an official test file."""
    paths = find(name, folder)
    tests = [paths.pop()] if name == "adult" else []
    return from_tables.load(name, paths, options, tests)


def _benchmark(name: str, about: str) -> Benchmark:
    return Benchmark(
        about,
        functools.partial(load, name),
        functools.partial(find, name),
        reads=(*TABLE, *LAYOUT),
        presets=OPTIONS[name],
        downloads=(_DOWNLOADS[name],),
    )


BENCHMARKS = {
    "adult": _benchmark("adult", "census incomes, by kind of employer"),
    "diabetes130": _benchmark("diabetes130", "readmission, by source of admission"),
    "sentiment": _benchmark("sentiment", "sentences of reviews, by site"),
}

# The fixed features on which the margin experiments compare linear classifiers.

Bounds = Mapping[str, tuple[float, float]]

_TEST_SHARE = 0.25
_ADULT_BOUNDS = {
    "age": (17, 90),
    "fnlwgt": (0, 1.5e6),
    "education-num": (1, 16),
    "capital-gain": (0, 99_999),
    "capital-loss": (0, 4356),
    "hours-per-week": (1, 99),
}
_DIABETES_BOUNDS = {
    "time_in_hospital": (1, 14),
    "num_lab_procedures": (0, 100),
    "num_procedures": (0, 6),
    "num_medications": (0, 50),
    "number_outpatient": (0, 5),
    "number_emergency": (0, 5),
    "number_inpatient": (0, 5),
    "number_diagnoses": (1, 9),
}
_DIABETES_LEAST_SHARE = 0.002
# Where ICD-9's chapters start, with diabetes (250) apart.
_CHAPTERS = (140, 240, 250, 251, 280, 290, 320, 390, 460, 520, 580, 630, 680, 710, 740, 780, 800)
_WORD_BUCKETS = 4096


def adult_features(folder: Path | None) -> Dataset:
    """Encodes Adult as numbers in [0, 1] and one-hot categories, in its official split."""

    def read(path: Path) -> pd.DataFrame:
        table = _read("adult", path)
        table["label"] = _labels(path, table.pop("income").str.rstrip("."), ">50K", "<=50K")
        return _with_numbers(path, table, _ADULT_BOUNDS)

    train, test = map(read, find("adult", folder))
    splits = _encoded(train, test, _ADULT_BOUNDS, least_share=0)
    return Dataset("adult", *splits, ("at most 50K", "over 50K"))


def diabetes_features(folder: Path | None, rng: np.random.Generator) -> Dataset:
    """Encodes Diabetes-130 likewise, to predict readmission within 30 days.

    A random quarter of the patients, with all their stays, are the test rows.
    """
    (path,) = find("diabetes130", folder)
    diagnoses, not_inputs = (
        ["diag_1", "diag_2", "diag_3"],
        ["encounter_id", "patient_nbr", "readmitted"],
    )
    table = _read("diabetes130", path, *not_inputs, *diagnoses, *_DIABETES_BOUNDS)
    table["label"] = _labels(path, table.readmitted, "<30", ">30", "NO")
    table[diagnoses] = table[diagnoses].map(_chapter)
    is_test = held_out(rng, table.patient_nbr.to_numpy(str), _TEST_SHARE)
    table = _with_numbers(path, table.drop(columns=not_inputs), _DIABETES_BOUNDS)
    # Twenty drugs that are mostly "No" would otherwise fill most of every row's length.
    table = table.mask(table.isin(["No", "None"]))
    splits = _encoded(table[~is_test], table[is_test], _DIABETES_BOUNDS, _DIABETES_LEAST_SHARE)
    return Dataset("diabetes", *splits, ("later or never", "readmitted within 30 days"))


def sentiment_features(folder: Path | None, rng: np.random.Generator) -> Dataset:
    """Encodes each sentence as a set of hashed words.

    A random quarter of the distinct sentences are the test rows, each of them once.
    """
    sentences, labels = [], []
    for path in find("sentiment", folder):
        table = _read("sentiment", path)
        labels += list(_labels(path, table.label, "1", "0"))
        words = (set(re.findall(r"[\w']+", sentence.lower())) for sentence in table.sentence)
        sentences += [" ".join(sorted(found)) for found in words]
    x = np.zeros((len(sentences), _WORD_BUCKETS), np.float32)
    for row, sentence in zip(x, sentences, strict=True):
        row[[zlib.crc32(word.encode()) % _WORD_BUCKETS for word in sentence.split()]] = 1
    rows, is_test = Split(x, np.array(labels)), held_out(rng, np.array(sentences), _TEST_SHARE)
    test = rows.take(is_test & ~pd.Series(sentences).duplicated().to_numpy())
    return Dataset("sentiment", rows.take(~is_test), test, ("negative", "positive"))


def _read(name: str, path: Path, *wanted: str) -> pd.DataFrame:
    """Reads one of a dataset's files as text without padding, in the layout of its preset."""
    columns = read_table(path, wanted, DataOptions(**OPTIONS[name]).dialect).columns
    return pd.DataFrame({key: list(map(str.strip, cells)) for key, cells in columns.items()})


def _with_numbers(path: Path, table: pd.DataFrame, bounds: Bounds) -> pd.DataFrame:
    with files.decoding(path):
        return table.astype(dict.fromkeys(bounds, float))


def _labels(path: Path, cells: pd.Series, positive: str, *negative: str) -> pd.Series:
    if unknown := set(cells) - {positive, *negative}:
        raise files.damaged(path, f"the label {min(unknown)[:20]!r}")
    return cells == positive


def _chapter(code: str) -> str:
    """Maps a diagnosis to its chapter of ICD-9."""
    number = code.partition(".")[0]
    return str(bisect.bisect(_CHAPTERS, int(number))) if number.isdecimal() else code[:1]


def _encoded(
    train: pd.DataFrame, test: pd.DataFrame, bounds: Bounds, least_share: float
) -> tuple[Split, Split]:
    """Scales numbers to [0, 1], and one-hot encodes what `least_share` of training rows have."""
    counts = {name: train[name].value_counts() for name in train if name not in ("label", *bounds)}
    kept = {name: sorted(c.index[c >= least_share * len(train)]) for name, c in counts.items()}

    def encode(table: pd.DataFrame) -> Split:
        columns = [((table[name] - lo) / (hi - lo)).clip(0, 1) for name, (lo, hi) in bounds.items()]
        columns += [table[name] == value for name, values in kept.items() for value in values]
        x = np.stack([column.to_numpy(np.float32) for column in columns], axis=1)
        return Split(x, table.label.to_numpy(bool))

    return encode(train), encode(test)
