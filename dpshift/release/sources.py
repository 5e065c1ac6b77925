"""The files of `dpshift train` as labelled rows. No row has a say in how another is read."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.lazy import Inputs
from dpshift.data.readers import arrays, images
from dpshift.data.readers.arrays import open_npz
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.images import Layout
from dpshift.privacy.units import Units
from dpshift.release.inputs import InputSpec
from dpshift.release.rows import PrivateRows
from dpshift.release.tables.labelled import (
    ColumnRoles,
    HeldOutTable,
    LabelSpec,
    Place,
    TrainingTable,
    persons_of,
)
from dpshift.release.tables.spec import TableSpec

BUCKETS = 2048


class Source(NamedTuple):
    """`unit` is what a person is called, if rows have them. `table` is what they came from."""

    rows: PrivateRows
    unit: str | None
    intake: InputSpec
    test: tuple[Inputs, np.ndarray] | None
    table: TrainingTable | None = None

    @property
    def clip_norm(self) -> float:
        """For a table, about the longest gradient: clipping more would understate a rare risk."""
        table = self.intake.table
        return round(math.sqrt(2 * len(table.featurizer.names)), 2) if table else 1.0

    @property
    def model(self) -> str:
        shape = self.intake.shape
        if self.intake.dtype != np.uint8 or len(shape) != 3 or min(shape[:2]) < 16:
            return "logistic"
        return "grey_cnn" if shape[2] == 1 else "cifar_cnn"


def of_table(
    path: Path,
    test: Path | None,
    roles: ColumnRoles,
    dialect: Dialect,
    buckets: int,
    accepted: Collection[str] = (),
) -> Source:
    """Its knots are the public bounds alone, so reading costs no budget."""
    data = TrainingTable.read(path, roles, dialect)
    held_out = None if test is None else HeldOutTable.read(test, data, dialect, accepted)
    reading = TableSpec(data.dialect, dataclasses.replace(data.featurizer, buckets=buckets))
    x = reading.rows(data.columns)
    return Source(
        PrivateRows(x, data.labels, data.units),
        roles.unit,
        InputSpec(x.shape[1:], x.dtype, reading),
        None if held_out is None else (reading.rows(held_out.columns), held_out.labels),
        data,
    )


def of_arrays(
    path: Path, test: Path | None, target: LabelSpec, label: str, unit: str | None
) -> Source:
    def labelled(path: Path) -> tuple[Inputs, np.ndarray]:
        x = arrays.read_inputs(path)
        return x, target.numbers_of(*array_cells(path, label, len(x)))

    names, (x, y) = arrays.open_npz(path).names, labelled(path)
    ids = arrays.UNITS if unit is None and arrays.UNITS in names else unit
    units = Units(len(y)) if ids is None else persons_of(*array_cells(path, ids, len(y)))
    if ids is None and (unused := sorted(set(names) - {arrays.INPUTS, label})):
        warnings.warn(
            f"{path}: {', '.join(unused)} is not used; if it holds person ids, name it with --unit",
            stacklevel=2,
        )
    intake, held_out = InputSpec.of(x), None if test is None else labelled(test)
    person = "person" if ids == arrays.UNITS else ids
    return Source(
        PrivateRows(x, y, units),
        person,
        intake,
        held_out and (intake.rows(held_out[0]), held_out[1]),
    )


def of_images(
    root: Path, test: Path | None, target: LabelSpec, unit: str | None, layout: Layout
) -> Source:
    def labelled(root: Path, paths: list[Path]) -> tuple[Inputs, np.ndarray]:
        y = target.numbers_of(*folder_cells(root, paths, 0))
        return images.read_pixels(paths, layout), y

    paths = images.list_images(root)
    check_levels(root, paths, has_persons=unit is not None)
    units = Units(len(paths)) if unit is None else persons_of(*folder_cells(root, paths, 1))
    held_out = None if test is None else labelled(test, images.list_images(test))
    x, y = labelled(root, paths)
    return Source(PrivateRows(x, y, units), unit, InputSpec.of(x), held_out)


def array_cells(path: Path, name: str, count: int) -> tuple[np.ndarray, Place]:
    """An array of labels or ids, as text."""
    values = open_npz(path).read(name)
    if values.shape not in ((count,), (count, 1)):
        raise DpshiftError(
            f"{path}: {name} has shape {values.shape}; save one value for each of {count:,} rows"
        )
    return arrays.as_text(values.ravel()), lambda row: f"{path}: row {row} of {name}"


def folder_cells(root: Path, paths: Sequence[Path], level: int) -> tuple[np.ndarray, Place]:
    """The name of each image's folder at that level below `root`."""
    places = [path.relative_to(root).parts for path in paths]
    names = np.array([place[min(level, len(place) - 1)] for place in places], object)
    return names, lambda row: str(paths[row])


def check_levels(root: Path, paths: Sequence[Path], *, has_persons: bool) -> None:
    """A folder within a class may be a person, who would not be protected as one."""
    wanted = "CLASS/PERSON/IMAGE" if has_persons else "CLASS/IMAGE"
    other = (
        "leave --unit out for CLASS/IMAGE" if has_persons else "add --unit for CLASS/PERSON/IMAGE"
    )
    for path in paths:
        if len(path.relative_to(root).parts) != len(wanted.split("/")):
            raise DpshiftError(
                f"{path} is not at {wanted} within {root}; name the folder of the classes, or "
                f"{other}"
            )
