"""Whom a study's epsilon protects: persons, where the data says whose each row is, or rows."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from dpshift.data.dataset import Split
from dpshift.privacy.units import Units

PROTECTED = ("person", "row")


class Protected(NamedTuple):
    """`person` is what one is called, and None where rows are protected."""

    units: Units
    person: str | None = None


def protected(config: ConfigDict, split: Split) -> Protected:
    if split.units is None or config.protect == "row":
        return Protected(Units(len(split)))
    return Protected(Units.of_persons(split.units), config.data.unit or "person")


def facts(config: ConfigDict, train: Split) -> dict[str, Any]:
    """What the record says of the persons in the training rows."""
    if train.units is None:
        return {}
    found: dict[str, Any] = {"rows_per_person": int(np.unique_counts(train.units).counts.max())}
    if config.protect == "person":
        found["persons"] = len(np.unique(train.units))
        found["persons_fingerprint"] = hashlib.sha256(train.units.tobytes()).hexdigest()[:16]
    return found
