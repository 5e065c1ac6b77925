"""MIMIC-III: death in hospital, from the notes of the first 48 hours in intensive care."""

import collections
import dataclasses
import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import from_tables
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset
from dpshift.data.options import TABLE, DataOptions
from dpshift.data.readers import files
from dpshift.data.readers.cells import fold, identity
from dpshift.data.readers.records import ExportedCsv
from dpshift.data.readers.tables import JoinedTables, TypedTable

OPTIONS = {
    "label": "outcome",
    "classes": ("survived", "died"),
    "unit": "subject_id",
    "groups": ("sex", "ethnicity", "insurance"),
    "text": ("notes",),
    "drop": ("sex", "ethnicity", "insurance", "dbsource"),
}
_WINDOW, _DAY, _ADULT_YEARS = timedelta(hours=48), timedelta(days=1), 18
_SUBFOLDERS = (
    "mimic3",
    "mimiciii/1.4",
    "mimic-iii-clinical-database-1.4",
    "physionet.org/files/mimiciii/1.4",
)
_ETHNICITIES = ("white", "black", "hispanic", "asian")
_REDACTED = re.compile(r"\[\*\*.*?\*\*\]")
_ABOUT = (
    "A row is an adult's stay of over 48 hours in intensive care, with the notes of its first 48 "
    "hours and no discharge notes. No patient is in two splits."
)


class Stay(NamedTuple):
    """One stay in intensive care. `cells` holds its row of the cohort, without the notes."""

    admission: str
    start: datetime
    cells: dict[str, str]


def find(folder: Path, table: str = "NOTEEVENTS") -> Path:
    """Returns the file of one of the database's tables."""
    names = [f"{name}.csv{end}" for name in (table, table.lower()) for end in (".gz", "")]
    return files.locate(folder, _SUBFOLDERS, *names)


def load(folder: Path, options: DataOptions) -> Dataset:
    """Builds the cohort, and reads it as any other table."""
    dataset = from_tables.from_joined("mimic3", JoinedTables([cohort(folder)]), options)
    return dataclasses.replace(dataset, about=f"{_ABOUT} {dataset.about}")


def cohort(folder: Path) -> TypedTable:
    """Returns a table with one row for each qualifying stay that has a note."""
    path = find(folder)
    stays = _stays(path.parent)
    rows = [
        stay.cells | {"notes": "\n".join(notes)}
        for stay, notes in zip(stays, _notes(path, stays), strict=True)
        if notes
    ]
    if not rows:
        raise DpshiftError(
            f"{path} has no note from the first 48 hours of an adult's stay; get the full "
            "database, as the open demo has no notes"
        )
    cells = {name: np.array([row[name] for row in rows], object) for name in rows[0]}
    return TypedTable.of(path, cells, {})


def _stays(folder: Path) -> list[Stay]:
    """Returns the adults' stays of over 48 hours."""
    people = ExportedCsv(find(folder, "PATIENTS"), "subject_id", "gender", "dob")
    patients = {identity(person): (sex, _time(people, born)) for person, sex, born in people}
    outcome = ("hospital_expire_flag", "deathtime")
    visits = ExportedCsv(find(folder, "ADMISSIONS"), "hadm_id", *outcome, "ethnicity", "insurance")
    admissions, deaths = {}, {}
    for admission, died, death, ethnicity, insurance in visits:
        deaths[identity(admission)] = _time(visits, death) if death.strip() else datetime.max
        if identity(died) not in ("0", "1"):
            raise visits.error(f"has {died!r} as hospital_expire_flag, not 0 or 1")
        admissions[identity(admission)] = {
            "outcome": OPTIONS["classes"][int(identity(died))],
            "ethnicity": next(
                (e for e in _ETHNICITIES if fold(ethnicity).startswith(e)), "other or unknown"
            ),
            "insurance": insurance,
        }

    stays = []
    table = ExportedCsv(
        find(folder, "ICUSTAYS"), "subject_id", "hadm_id", "intime", "outtime", "dbsource"
    )
    for person, admission, intime, outtime, system in table:
        person, admission = identity(person), identity(admission)
        if person not in patients or admission not in admissions:
            other = visits if person in patients else people
            raise DpshiftError(
                f"{other.path} lacks the row for line {table.line} of {table.path}; get both again"
            )
        if not (intime.strip() and outtime.strip()):
            continue
        (sex, born), start = patients[person], _time(table, intime)
        age = start.year - born.year - ((start.month, start.day) < (born.month, born.day))
        # A bed is often signed out hours after a death, which the notes would then give away.
        end = min(_time(table, outtime), deaths[admission])
        if age >= _ADULT_YEARS and end - start > _WINDOW:
            cells = {"subject_id": person, "sex": sex, "dbsource": system}
            stays.append(Stay(admission, start, cells | admissions[admission]))
    if not stays:
        raise DpshiftError(f"{table.path} has no adult's stay of over 48 hours; get the full table")
    return sorted(stays, key=lambda stay: (stay.admission, stay.start))


def _notes(path: Path, stays: list[Stay]) -> list[list[str]]:
    """Returns each stay's notes. Only these are kept in memory as the table streams by."""
    kept: list[list[str]] = [[] for _ in stays]
    by_admission = collections.defaultdict(list)
    for stay, notes in zip(stays, kept, strict=True):
        by_admission[stay.admission].append((stay.start, notes))
    table = ExportedCsv(
        path, "hadm_id", "chartdate", "charttime", "category", "description", "iserror", "text"
    )
    for admission, date, time, category, description, is_error, text in table:
        windows = by_admission.get(identity(admission))
        if not windows or identity(is_error) == "1" or "discharge" in fold(category + description):
            continue
        # A note with only a date counts if that whole day ends within the window.
        earliest = _time(table, time if time.strip() else date)
        latest = earliest if time.strip() else earliest + _DAY
        for start, notes in windows:
            if start <= latest <= start + _WINDOW:
                notes.append(_REDACTED.sub(" ", text))
    return [sorted(notes) for notes in kept]


def _time(table: ExportedCsv, cell: str) -> datetime:
    try:
        return datetime.fromisoformat(cell.strip()).replace(tzinfo=None)
    except ValueError as error:
        raise table.error(f"has {cell[:30]!r}, not a time like 2101-10-20 19:08:00") from error


BENCHMARKS = {
    "mimic3": Benchmark(
        "death in hospital, from clinical notes",
        load,
        find,
        reads=TABLE,
        presets=OPTIONS,
        by_hand="get credentials at physionet.org; save MIMIC-III v1.4's tables in mimic3/",
    )
}
