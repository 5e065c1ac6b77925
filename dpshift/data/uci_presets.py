"""Adult, Diabetes-130 and the sentiment sentences, as settings of the route for any table."""

from pathlib import Path
from typing import Any

from dpshift.data import files, tables
from dpshift.data.dataset import Dataset
from dpshift.data.options import Options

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
    },
    "sentiment": {
        "columns": ("sentence", "label"),
        "delimiter": "tab",
        "quoting": "none",
        "label": "label",
        "classes": ("negative: 0", "positive: 1"),
        "text": ("sentence",),
        "domain": tables.FILE,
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


def find(name: str, folder: Path | None) -> list[Path]:
    subfolders, names = _FILES[name]
    return [files.locate(folder, subfolders, file, f"{file}.gz") for file in names]


def load(name: str, folder: Path, options: Options) -> Dataset:
    paths = find(name, folder)
    tests = [paths.pop()] if name == "adult" else []
    return tables.load(name, paths, options, tests)
