"""A study's `Dataset` from an .npz file with `x` and `y`, or `x_train`, `y_train` and the like."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import assembly, cache
from dpshift.data.assembly import ROLES, TRAIN, RowInfo, RowTargets
from dpshift.data.categories import Categories, listing
from dpshift.data.dataset import Dataset
from dpshift.data.lazy import LazyRows
from dpshift.data.options import DataOptions
from dpshift.data.persons import Persons
from dpshift.data.readers import files, images
from dpshift.data.readers.arrays import NpzFile, as_inputs, as_text

_INPUTS, _LABELS = ("x", "images", "inputs", "features", "data"), ("y", "labels", "label", "target")


def load(path: Path, options: DataOptions) -> Dataset:
    """Reads the file. Arrays named `groups`, `domain` and `unit` are used as such by default."""
    archive = NpzFile(path)
    parts = _parts(archive)
    inputs = [_find(archive, role, part, _INPUTS) for role, part in parts.items()]
    sizes = _checked_sizes(archive, inputs)
    used = set(inputs)

    def values(*names: str) -> np.ndarray:
        found = [_find(archive, role, part, names) for role, part in parts.items()]
        used.update(found)
        pieces = [archive.column(*pair) for pair in zip(found, sizes, strict=True)]
        with files.decoding(path):  # the splits' types may have nothing in common
            return np.concatenate(pieces)

    def column(*names: str) -> Categories:
        with files.decoding(path):
            cells = as_text(values(*names))
        return Categories(
            cells, lambda row: f"{path}: row {row} has {cells[row]!r} in {names[0]}", str
        )

    def persons(name: str) -> Persons:
        with files.decoding(path):
            ids = as_text(values(name))
        return Persons.of(ids, name, lambda row: f"{path}: row {row} of {name}", str.strip)

    def optional(chosen: str, usual: str) -> str:
        return chosen or (usual if any(usual in part for part in parts.values()) else "")

    labels = (options.label,) if options.label else _LABELS
    if options.task == "regression":
        target = RowTargets(values(*labels))
        if target.y.dtype.kind not in "fiub" or not np.isfinite(target.y).all():
            raise DpshiftError(f"{path}: {labels[0]} holds text, NaN or inf; drop those rows")
    else:
        target = assembly.classes_of(column(*labels), options.classes)
    if options.split and len(parts) > 1:
        raise DpshiftError(f"{path} has arrays for each split already; leave data.split out")
    domain, unit = optional(options.domain, "domain"), optional(options.unit, "unit")
    groups = options.groups or filter(None, [optional("", "groups")])
    roles = None if list(parts) == [TRAIN] else np.repeat(list(parts), sizes)
    info = RowInfo(
        target,
        [{name: column(name) for name in entry.split("+")} for entry in groups],
        column(domain) if domain else None,
        persons(unit) if unit else None,
        assembly.roles_of(column(options.split)) if options.split else roles,
    )

    def decode(notes: dict[str, Any]) -> Iterator[np.ndarray]:
        return (as_inputs(block) for name in inputs for block in archive.blocks(name))

    def encode(train: np.ndarray) -> tuple[LazyRows, str]:
        x, _ = cache.cached_rows(path, [path], inputs, sum(sizes), decode)
        return x, images.size_note(x) if x.ndim == 4 else ""

    if unused := [
        n
        for n in archive.names
        if n not in used and not set(_INPUTS).isdisjoint(re.split("[_-]", n.lower()))
    ]:
        warnings.warn(
            f"{path}: {listing(unused)} is not used; name splits like x_test and y_test, and mark "
            "other test rows in an array called domain",
            stacklevel=2,
        )
    return assembly.assemble(path.name, path, info, options, encode)


def _parts(archive: NpzFile) -> dict[int, dict[str, str]]:
    """Sorts the arrays by split, as in `{TEST: {"x": "X_test", "y": "y_test"}}`."""
    parts: dict[int, dict[str, str]] = {}
    for name in archive.names:
        words = re.split("[_-]", name.lower())
        if len(words) > 1 and (words[0] in ROLES or words[-1] in ROLES):
            role = ROLES[words.pop(0 if words[0] in ROLES else -1)]
            parts.setdefault(role, {})["_".join(words)] = name
    # An array with no role in its name is the training rows'.
    parts[TRAIN] = {name.lower(): name for name in archive.names} | parts.get(TRAIN, {})
    return {
        role: part
        for role, part in sorted(parts.items())
        if role == TRAIN or not part.keys().isdisjoint((*_INPUTS, *_LABELS))
    }


def _find(archive: NpzFile, role: int, part: dict[str, str], names: tuple[str, ...]) -> str:
    """Returns the array of one split that has the first of `names` to be present."""
    for name in names:
        if name.lower() in part:
            return part[name.lower()]
    split = next(word for word, number in ROLES.items() if number == role)
    wanted = f"{names[0]} or " * (role == TRAIN) + f"{names[0]}_{split}"
    raise DpshiftError(
        f"{archive.path} has no array {wanted} (it has: "
        f"{listing(archive.names)}); add it, as in np.savez(path, x=x, y=y)"
    )


def _checked_sizes(archive: NpzFile, inputs: list[str]) -> list[int]:
    """Returns the number of rows in each split's inputs, which must have rows of one kind."""
    headers = [archive.input_header(name) for name in inputs]
    for name, (shape, _, dtype) in zip(inputs, headers, strict=True):
        if (shape[1:], dtype == np.uint8) != (headers[0].shape[1:], headers[0].dtype == np.uint8):
            raise DpshiftError(
                f"{archive.path}: the rows of {name} and {inputs[0]} differ in shape or type; save "
                "them alike"
            )
    return [header.shape[0] for header in headers]
