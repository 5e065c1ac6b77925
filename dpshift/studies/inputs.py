"""The data that a study reads: its rows, their pretrained features, and whose rows they are."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from dpshift.data import load_dataset
from dpshift.data.dataset import Dataset, Split, changed_sets
from dpshift.data.options import DataOptions
from dpshift.models.features import FeatureExtractor
from dpshift.privacy.units import Units
from dpshift.studies.base import Scenario, rng_for

PROTECTED = ("person", "row")


def load_folds(config: ConfigDict, own: Dataset | None) -> list[Dataset]:
    """Loads the dataset, or one for each of `data.folds`, sampled down to the wanted sizes.

    A dataset that was given from Python, `own`, takes the place of `data.name`.
    """
    data, names = config.data, {field.name for field in dataclasses.fields(DataOptions)}
    options: dict[str, Any] = {name: value for name, value in data.items() if name in names}
    if "train" in config:
        options["validation_fraction"] = config.train.validation_fraction
    else:
        options["validation_fraction"] = 0

    def some_tests(split: Split) -> Split:
        # Released corruptions keep the same images as the clean set.
        return split.sample(rng_for(data.seed, "test rows"), data.test_examples)

    def subset(dataset: Dataset) -> Dataset:
        return dataclasses.replace(
            dataset,
            train=dataset.train.sample(rng_for(data.seed, "training rows"), data.train_examples),
            test=some_tests(dataset.test),
            shifted=changed_sets(dataset.shifted, some_tests),
        )

    if own:
        return [subset(own)]
    return [
        subset(load_dataset(data.name, data.dir, fold=f, **options)) for f in data.folds or [""]
    ]


@dataclasses.dataclass(frozen=True)
class PretrainedInputs:
    """Replaces images by their pretrained features. Without an `extractor` it changes nothing."""

    extractor: FeatureExtractor | None
    about: str = ""

    @classmethod
    def of(cls, config: ConfigDict) -> "PretrainedInputs":
        """Loads the extractor that `config.features` names, if any."""
        model, size = config.features.model, config.features.size
        if not model:
            return cls(None)
        extractor = FeatureExtractor(model, size)
        about = (
            f"Inputs are the frozen features of {model} (weights {extractor.digest}) at {size} "
            "pixels. Epsilon does not cover the data that it was trained on."
        )
        return cls(extractor, about)

    @property
    def weights(self) -> str:
        """The digest of the extractor's weights, or ""."""
        return self.extractor.digest if self.extractor else ""

    def _split(self, split: Split) -> Split:
        return split.with_inputs(self.extractor.features_of(split.x)) if self.extractor else split

    def dataset(self, dataset: Dataset) -> Dataset:
        """The dataset with features in all its splits."""
        return dataset.changed(self._split) if self.extractor else dataset

    def scenario(self, scenario: Scenario) -> Scenario:
        """The scenario with features in its dataset and its test sets."""
        if not self.extractor:
            return scenario
        tests = changed_sets(scenario.tests, self._split)
        return dataclasses.replace(scenario, dataset=self.dataset(scenario.dataset), tests=tests)


class Protected(NamedTuple):
    """The units that epsilon protects. `person` is the word for one, or None if they are rows."""

    units: Units
    person: str | None = None


def protected(config: ConfigDict, split: Split) -> Protected:
    """The persons of a split if it names them and `config.protect` allows, and else its rows."""
    if split.units is None or config.protect == "row":
        return Protected(Units(len(split)))
    return Protected(Units.of_persons(split.units), config.data.unit or "person")


def person_facts(config: ConfigDict, train: Split) -> dict[str, Any]:
    """What the study's record says about the persons in the training rows."""
    if train.units is None:
        return {}
    found: dict[str, Any] = {"rows_per_person": int(np.unique_counts(train.units).counts.max())}
    if config.protect == "person":
        found["persons"] = len(np.unique(train.units))
        found["persons_fingerprint"] = hashlib.sha256(train.units.tobytes()).hexdigest()[:16]
    return found
