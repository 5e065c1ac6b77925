"""Writes a study's `results.csv` and `config.json`, and reads those of every version."""

import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.data.readers.records import ExportedCsv
from dpshift.storage import files
from dpshift.storage.files import as_text_cell, write_text
from dpshift.studies import halves
from dpshift.studies.results import Results
from dpshift.studies.shift.methods import MARGIN
from dpshift.version import __version__

FORMAT_VERSION = 6
RESULTS, CONFIG = "results.csv", "config.json"
COLUMNS = {
    **dict.fromkeys(("study", "dataset", "model", "scenario", "method"), "str"),
    "noise_multiplier": "float64",
    "seed": "Int64",
    **dict.fromkeys(("split", "shift"), "str"),
    "severity": "Int64",
    **dict.fromkeys(("group", "metric"), "str"),
    "value": "float64",
    "count": "Int64",
    **dict.fromkeys(("epsilon", "delta"), "float64"),
    **dict.fromkeys(("unit", "relation", "accountant"), "str"),
    **dict.fromkeys(("tv_add_remove", "tv_replace_one"), "float64"),
    **dict.fromkeys(("learning_rate", "batch_size", "clip_norm"), "float64"),
    "origin": "str",
    **dict.fromkeys(("weight_decay", "target_epsilon"), "float64"),
    **dict.fromkeys(("step", "trial"), "Int64"),
    "search_epsilon": "float64",
    "search_accountant": "str",
    "draw": "Int64",
    "halves": "str",
}
_SINCE_VERSION = {
    **dict.fromkeys(("learning_rate", "batch_size", "clip_norm", "origin"), 2),
    **dict.fromkeys(("weight_decay", "target_epsilon", "step"), 3),
    **dict.fromkeys(("trial", "search_epsilon", "search_accountant"), 4),
    **dict.fromkeys(("draw", "halves"), 6),
}
_TEXT = [name for name, kind in COLUMNS.items() if kind == "str"]
_RESTORE = "restore it, or run the study again"
_RECORD_FIELDS = ("config", "data", "model", "about", "runs_done", "runs_planned", "environment")


def as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Makes a results table, with every column in its stored type, from rows by column name."""
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    table[_TEXT] = table[_TEXT].astype(object).where(table[_TEXT].notna(), "")
    return table.astype(COLUMNS)


def environment() -> dict[str, Any]:
    """The package versions and the hardware, for a study's record."""
    packages = ("jax", "jaxlib", "flax", "optax", "dp-accounting", "numpy", "scikit-learn")
    return {
        "versions": {"dpshift": __version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in packages},
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "cpu_cores": hardware.cores(),
            "system": f"{platform.system()} {platform.machine()}",
        },
    }


def save(folder: Path, results: Results) -> None:
    """Writes both files. Text that a spreadsheet would run as a formula is escaped."""
    table = results.table.copy()
    for name in _TEXT:
        table[name] = table[name].map({text: as_text_cell(text) for text in table[name].unique()})
    write_text(folder / RESULTS, table.to_csv(index=False, lineterminator="\n"))
    save_record(folder / CONFIG, results.record, len(table))


def save_record(path: Path, record: dict[str, Any], rows: int) -> None:
    """Writes a study's record, with the format's version and the number of `rows` in its table."""
    record = record | {"format_version": FORMAT_VERSION, "rows": rows}
    write_text(path, json.dumps(record, indent=2) + "\n")


def refuse_foreign(folder: Path) -> None:
    """Refuses a `results.csv` that dpshift did not write, which it tells by the header."""
    files.refuse_foreign(folder / RESULTS, rb"\A.*tv_replace_one")


def load(folder: Path) -> Results:
    """Reads both files. A table that was cut short or edited is refused."""
    record, path = read_record(folder / CONFIG), folder / RESULTS
    # Version 1 had no grids, so the record holds each method's one setting.
    stored = [name for name in COLUMNS if record["format_version"] >= _SINCE_VERSION.get(name, 1)]
    cells = pd.DataFrame(list(ExportedCsv(path, *stored, fix=_RESTORE)), columns=stored, dtype=str)
    try:
        table = _typed(cells.reindex(columns=list(COLUMNS), fill_value=""))
    except (ValueError, TypeError) as error:
        raise DpshiftError(f"{path} is not as dpshift wrote it ({error}); {_RESTORE}") from error
    if len(table) < record["rows"]:
        raise DpshiftError(f"{path} has {len(table)} of its {record['rows']} rows; {_RESTORE}")
    if record["format_version"] < 3:  # the margin classifier's level stood in `epsilon` alone
        table.loc[(table.method == MARGIN) & (table.study != "margin"), "target_epsilon"] = (
            table.epsilon
        )
    return Results(table, record)


def read_record(path: Path) -> dict[str, Any]:
    """Reads a study's record. A file that is not one, or is of a newer format, is refused."""
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
        if version > FORMAT_VERSION:
            raise DpshiftError(f"{path} has format version {version}; upgrade dpshift to read it")
        return record | {field: record[field] for field in (*_RECORD_FIELDS, "rows")}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DpshiftError(
            f"{path} is not a study's record ({error!r}); restore it, or use another folder"
        ) from error


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    """Converts cells of text to their columns' types, also if a spreadsheet has saved them."""
    # The report selects rows by these, and would leave out an edited one without a word.
    for name in ("study", "method", "split", "metric"):
        if edited := [c for c in table[name].unique() if not re.fullmatch("[a-z0-9_+]+", c)]:
            raise ValueError(f"{edited[0]!r} is no {name}")
    for name in COLUMNS:
        cells = table[name]
        if name in _TEXT:
            table[name] = cells.str.removeprefix("'")
        else:
            table[name] = [float(cell.replace(",", ".") or "nan") for cell in cells.tolist()]
    if not table.halves.str.fullmatch(halves.TEXT_PATTERN).all():
        raise ValueError("a cell of halves was changed")
    return table.astype(COLUMNS)
