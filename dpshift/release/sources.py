"""The files of `dpshift train` as labelled rows, and the release of a model of them.

Reading spends no budget, since no row has a say in how another is read: the classes, the size of
images and the features of a table all come from the user. A study's loaders take these from the
rows, so a release shares only the file readers with them.
"""

import dataclasses
import math
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.lazy import Inputs
from dpshift.data.readers import arrays, images
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.images import Layout
from dpshift.models.features import FeatureExtractor
from dpshift.privacy import keys
from dpshift.privacy.units import Units
from dpshift.release.account import ProfileBudget
from dpshift.release.features import FeatureSpec, TextEncoder
from dpshift.release.inputs import InputSpec, array_cells, featured
from dpshift.release.network_model import ReleasedModel
from dpshift.release.rows import PrivateRows, as_inputs
from dpshift.release.tables.labelled import (
    ColumnRoles,
    GroupSpec,
    HeldOutTable,
    LabelSpec,
    Place,
    TrainingTable,
    persons_of,
)
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import TableSpec
from dpshift.release.training import release_model
from dpshift.training.network import Model

BUCKETS = 2048  # the default number of hashed features of a table


class Source(NamedTuple):
    """The training rows of a table, an .npz file or a folder of images.

    Attributes:
      rows: the inputs, class numbers and units.
      classes: the label of each class number.
      unit: what a person is called, if the rows belong to persons.
      input_spec: how the model will read new files.
      test: the inputs and class numbers of the test file, if there is one.
      table: the table that the rows came from, if they did.
      groups: the name of each row's group, if groups were declared.
    """

    rows: PrivateRows
    classes: tuple[str, ...]
    unit: str | None
    input_spec: InputSpec
    test: tuple[Inputs, np.ndarray] | None
    table: TrainingTable | None = None
    groups: np.ndarray | None = None

    @property
    def default_clip_norm(self) -> float | None:
        """For a plain table, about the longest gradient; else None, so that the probe chooses.

        Clipping a table's gradients more would understate a rare risk.
        """
        if not self.table or self.input_spec.features:
            return None
        return round(math.sqrt(2 * len(self.table.columns)), 2)

    @property
    def default_model(self) -> str:
        """The name of a CNN for images of at least 16 pixels a side, and else "logistic"."""
        shape = self.rows.x.shape[1:]
        if self.rows.x.dtype != np.uint8 or len(shape) != 3 or min(shape[:2]) < 16:
            return "logistic"
        return "grey_cnn" if shape[2] == 1 else "cifar_cnn"

    def with_features(self, extractor: FeatureExtractor) -> "Source":
        """The same with the features of its images. The model will take those of `test` itself."""
        x, input_spec = featured(extractor, self.rows.x)
        return self._replace(rows=dataclasses.replace(self.rows, x=x), input_spec=input_spec)


def release_source(
    source: Source,
    model: Model,
    *,
    epsilon: float,
    delta: float,
    threshold: float | None = None,
    **options: Any,
) -> ReleasedModel:
    """Trains a model on `source` by DP-SGD, so that it predicts from files like the source's.

    Args:
      source: the training rows.
      model: a Flax model with an output for each class.
      epsilon: the whole budget. A table's profile gets a small part, and DP-SGD the rest.
      delta: split in the same way.
      threshold: the probability from which the second of two classes is predicted, if not 0.5.
      **options: further arguments of `release_model`.
    """
    table, input_spec = source.table, source.input_spec
    budget = None
    if table:
        budget = ProfileBudget.of(table.units.count, len(table.columns), epsilon, delta)
    options.setdefault("clip_norm", source.default_clip_norm)
    labels = source.rows.y
    if options.get("balance_by") in ("classes", "both"):  # the statement will name them
        labels, options["classes"] = np.array(source.classes)[labels], source.classes
    released = release_model(
        model,
        (source.rows.x, labels),
        epsilon=epsilon - (budget.epsilon if budget else 0),
        delta=delta - (budget.delta if budget else 0),
        units=source.rows.units.index,
        unit=source.unit,
        groups=source.groups,
        **options,
    )
    if budget:
        assert table
        assert input_spec.table
        key = keys.key_from(None)
        profile = Profile.private(key, table.encoder, table.columns, table.units, budget.mu)
        input_spec = InputSpec.of_table(dataclasses.replace(input_spec.table, profile=profile))
    return dataclasses.replace(
        released,
        input_spec=input_spec,
        classes=source.classes,
        threshold=threshold,
        profile_budget=budget,
    )


def of_table(
    path: Path,
    test: Path | None,
    roles: ColumnRoles,
    dialect: Dialect,
    buckets: int,
    accept: Collection[str] = (),
    groups: GroupSpec | None = None,
    extractor: FeatureExtractor | None = None,
) -> Source:
    """Reads a table into `buckets` hashed features. Only columns with public bounds get ranks.

    `accept` names columns that may have another form in the `test` file. With an `extractor`, the
    columns of `roles.text` get its features.
    """
    data = TrainingTable.read(path, roles, dialect, groups)
    encoder = dataclasses.replace(data.encoder, buckets=buckets)
    held_out = None if test is None else HeldOutTable.read(test, data, dialect, accept)
    if extractor:
        encoder = TextEncoder.of(encoder, FeatureSpec.of(extractor))
    test_rows = None
    if held_out:
        test_rows = as_inputs(encoder.transform(held_out.columns)), held_out.labels
    return Source(
        PrivateRows(as_inputs(encoder.transform(data.columns)), data.labels, data.units),
        roles.target.outcomes,
        roles.unit,
        InputSpec.of_table(TableSpec(data.dialect, encoder)),
        test_rows,
        data,
        data.groups,
    )


def of_arrays(
    path: Path,
    test: Path | None,
    target: LabelSpec,
    label: str,
    unit: str | None,
    groups: GroupSpec | None = None,
) -> Source:
    """Reads an .npz file: the inputs `x`, and the arrays that `label`, `unit` and `groups` name.

    An array that is called "unit" holds the person ids unless another is named.
    """

    def cells(path: Path, name: str, count: int) -> tuple[np.ndarray, Place]:
        return array_cells(path, name, count), lambda row: f"{path}: row {row} of {name}"

    def labelled(path: Path) -> tuple[Inputs, np.ndarray]:
        x = arrays.read_inputs(path)
        return x, target.numbers_of(*cells(path, label, len(x)))

    names, (x, y) = arrays.open_npz(path).names, labelled(path)
    ids = arrays.UNITS if unit is None and arrays.UNITS in names else unit
    units = Units(len(y)) if ids is None else persons_of(*cells(path, ids, len(y)))
    used = {arrays.INPUTS, label, groups and groups.column}
    if ids is None and (unused := sorted(set(names) - used)):
        warnings.warn(
            f"{path}: {', '.join(unused)} is not used; if it holds person ids, name it with --unit",
            stacklevel=2,
        )
    input_spec, held_out = InputSpec.of(x), None if test is None else labelled(test)
    return Source(
        PrivateRows(x, y, units),
        target.outcomes,
        "person" if ids == arrays.UNITS else ids,
        input_spec,
        held_out and (input_spec.checked(held_out[0]), held_out[1]),
        groups=groups.names_of(*cells(path, groups.column, len(y))) if groups else None,
    )


def of_images(
    root: Path, test: Path | None, target: LabelSpec, unit: str | None, layout: Layout
) -> Source:
    """Reads a folder of CLASS/IMAGE, or with a `unit` of CLASS/PERSON/IMAGE, at a given size."""

    def labelled(root: Path, paths: list[Path]) -> tuple[Inputs, np.ndarray]:
        y = target.numbers_of(*_folder_names(root, paths, 0))
        return images.read_pixels(paths, layout), y

    paths = images.list_images(root)
    _check_depth(root, paths, has_persons=unit is not None)
    units = Units(len(paths)) if unit is None else persons_of(*_folder_names(root, paths, 1))
    held_out = None if test is None else labelled(test, images.list_images(test))
    x, y = labelled(root, paths)
    return Source(PrivateRows(x, y, units), target.outcomes, unit, InputSpec.of(x), held_out)


def _folder_names(root: Path, paths: Sequence[Path], level: int) -> tuple[np.ndarray, Place]:
    """Returns the name of each image's folder at that level below `root`."""
    places = [path.relative_to(root).parts for path in paths]
    names = np.array([place[min(level, len(place) - 1)] for place in places], object)
    return names, lambda row: str(paths[row])


def _check_depth(root: Path, paths: Sequence[Path], *, has_persons: bool) -> None:
    """Refuses other levels of folders: they may be persons, who would not be protected as such."""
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
