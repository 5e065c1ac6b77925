"""A study's `Dataset` from prepared TFDS data: images, tensors, text or scalar features."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import cache, from_tables
from dpshift.data.assembly import ROLES, TRAIN, RowTargets
from dpshift.data.categories import listing
from dpshift.data.dataset import Dataset, Split
from dpshift.data.lazy import LazyRows
from dpshift.data.options import DataOptions
from dpshift.data.readers import arrays, images
from dpshift.data.readers.cells import fold
from dpshift.data.readers.tables import JoinedTables, TypedTable
from dpshift.data.readers.tfds import TfdsDataset, flat

Columns = dict[str, list[Any]]
_HIDDEN = "(not labelled)"


def load(name: str, root: Path, options: DataOptions) -> Dataset:
    """Reads the labelled splits of a dataset in `root`. Its scalar features act as columns."""
    prepared = TfdsDataset(name, root)
    label = _label(prepared, options.label)
    # A benchmark that hides its test labels stores them as -1.
    splits = [
        split
        for split, about in sorted(prepared.info.splits.items())
        if split in ROLES
        and about.num_examples
        and any(record[label] != -1 for record in prepared.records(split))
    ]
    if TRAIN not in map(ROLES.get, splits):
        raise DpshiftError(
            f"{prepared.folder} has no labelled train split (it has: "
            f"{listing(list(prepared.info.splits))}); name a dataset that has one"
        )
    roles = np.repeat(
        [ROLES[s] for s in splits], [prepared.info.splits[s].num_examples for s in splits]
    )
    inputs, columns = _read(prepared, splits, options.image_size)
    joined = _as_table(prepared, columns, label)
    target, feature = None, prepared.features[label]
    if getattr(feature, "names", None) and -1 in columns[label]:
        options = dataclasses.replace(options, exclude=(*options.exclude, f"{label}: {_HIDDEN}"))
    if getattr(feature, "names", None) and not options.classes and options.task != "regression":
        target = RowTargets(np.array(columns[label]), feature.names)
    options = dataclasses.replace(options, label=label)
    if inputs is None:
        supervised = _supervised(prepared, 0)
        unused = [n for n in columns if supervised and n not in supervised]
        options = dataclasses.replace(options, drop=(*options.drop, *unused))
    return from_tables.from_joined(name, joined, options, roles=roles, target=target, inputs=inputs)


def read_split(name: str, root: Path, split: str) -> Split:
    """Reads the images and labels of one split, in their stored order."""
    prepared = TfdsDataset(name, root)
    inputs, columns = _read(prepared, [split], 0)
    if inputs is None:
        raise DpshiftError(f"{prepared.folder} holds no images; prepare {name} again")
    return Split(inputs, np.array(columns[_label(prepared, "")]))


def _supervised(prepared: TfdsDataset, place: int) -> list[str]:
    """Returns the features that the dataset names as inputs (0) or as labels (1)."""
    if not (keys := prepared.info.supervised_keys):
        return []
    named = keys[place] if isinstance(keys[place], tuple) else flat(keys[place]).values()
    return [n for n in prepared.features if any(f"{n}/".startswith(f"{key}/") for key in named)]


def _scalars(prepared: TfdsDataset) -> list[str]:
    kinds = prepared.tfds.features
    return [
        n for n, f in prepared.features.items() if isinstance(f, kinds.Tensor) and f.shape == ()
    ]


def _label(prepared: TfdsDataset, chosen: str) -> str:
    scalars = _scalars(prepared)
    wanted = [chosen] if chosen else [*_supervised(prepared, 1), "label"]
    if found := [name for key in wanted for name in scalars if fold(name) == fold(key)]:
        return found[0]
    raise DpshiftError(
        f"{prepared.folder} has no label {wanted[0]!r}; set data.label to one of {listing(scalars)}"
    )


def _array_input(prepared: TfdsDataset) -> str | None:
    """Names the image or tensor to learn from; None if the inputs are scalars and text."""
    kinds, supervised = prepared.tfds.features, _supervised(prepared, 0)
    scalars = _scalars(prepared)
    others = [name for name in supervised or prepared.features if name not in scalars]
    for name in others:
        feature = prepared.features[name]
        if isinstance(feature, kinds.Image) or (
            type(feature) is kinds.Tensor and None not in feature.shape
        ):
            return name
    if others and (supervised or len(scalars) < 2):
        raise DpshiftError(
            f"{prepared.folder}: {others[0]} is no image, text or tensor of one shape; make arrays "
            "of it, and save them as an .npz file"
        )
    return None


def _read(
    prepared: TfdsDataset, splits: Sequence[str], side: int
) -> tuple[LazyRows | None, Columns]:
    """Returns each row's image or tensor, if it has one, and every scalar feature."""
    name, scalars = _array_input(prepared), _scalars(prepared)

    def records(columns: Columns) -> Iterator[dict[str, Any]]:
        for split in splits:
            for record in prepared.records(split):
                for key in scalars:
                    value = record[key]
                    if isinstance(value, bytes):  # escaped, so that binary ids stay distinct
                        value = value.decode(errors="backslashreplace")
                    columns.setdefault(key, []).append(value)
                yield record

    if name is None:
        columns: Columns = {}
        for _ in records(columns):
            pass
        return None, columns
    feature = prepared.features[name]

    def encoded(columns: Columns) -> Iterator[images.Encoded]:
        return ((f"row {n} of {prepared.folder}", r[name]) for n, r in enumerate(records(columns)))

    def decode(columns: Columns) -> Iterator[np.ndarray]:
        if isinstance(feature, prepared.tfds.features.Image):
            layout = images.common_layout(encoded({}), side)
            return images.decoded(encoded(columns), functools.partial(images.fitted, layout))
        rows = (feature.decode_example_np(record[name])[None] for record in records(columns))
        return map(arrays.as_inputs, rows)

    shards = [path for split in splits for path in prepared.shards(split)]
    count = sum(prepared.info.splits[split].num_examples for split in splits)
    return cache.cached_rows(prepared.folder, shards, ("tfds", name, side), count, decode)


def _as_table(prepared: TfdsDataset, columns: Columns, label: str) -> JoinedTables:
    cells, numbers = {}, {}
    for name, values in columns.items():
        if names := getattr(prepared.features[name], "names", None):
            absent = _HIDDEN if name == label else ""
            values = [names[value] if value >= 0 else absent for value in values]
        elif not isinstance(values[0], str):
            numbers[fold(name)] = np.array(values, float)
        cells[fold(name)] = np.array([str(value) for value in values], object)
    return JoinedTables([TypedTable.of(prepared.folder, cells, numbers)])
