"""The data that a study reads: its rows, their pretrained features, and whose rows they are."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import DATASETS, lazy, load_dataset
from dpshift.data.cache import TemporaryCache
from dpshift.data.dataset import Dataset, Split, changed_sets
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.options import DataOptions
from dpshift.models.features import SCATTERNET, FeatureExtractor, SharedRows
from dpshift.models.scatternet import ORDERS, private_moments
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units
from dpshift.studies.base import Scenario, key_for, rng_for

PROTECTED = ("person", "row")
NORMALIZATIONS = ("row", "private")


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
    if (extractor := PretrainedInputs.of(config).extractor) and extractor.reads_texts:
        if own or (data.name in DATASETS and "text_encoder" not in DATASETS[data.name].reads):
            raise DpshiftError(
                f"{extractor.model} reads texts, and {own or data.name} holds numbers; name a "
                "model of images, or study a table with a column of text"
            )
        options["text_encoder"] = extractor.features_of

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
    """Replaces images by their features. Texts have theirs already, from `load_folds`."""

    config: ConfigDict
    extractor: FeatureExtractor | None = None
    # Every scenario's training rows last as long as the study, so they share one limit on memory.
    _training: list[LazyRows] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, config: ConfigDict) -> "PretrainedInputs":
        """Loads the extractor that `config.features` names, if any."""
        model, size = config.features.model, config.features.size
        is_normalized = not spent_mu(config)
        return cls(
            config, FeatureExtractor(model, size, is_normalized=is_normalized) if model else None
        )

    @property
    def weights(self) -> str:
        """The digest of a model of images, or "". The data's fingerprint has a text encoder's."""
        return self.extractor.digest if self.extractor and not self.extractor.reads_texts else ""

    @property
    def about(self) -> str:
        """What the inputs are, for the report."""
        model, size = self.config.features.model, self.config.features.size
        if spent_mu(self.config):
            return (
                "Inputs are ScatterNet features, standardised by a noisy mean and variance of each "
                "channel. Unlike any other preparation, these are covered by every epsilon. All "
                "runs share one draw of them."
            )
        if model == SCATTERNET:
            return "Inputs are ScatterNet features, each image's normalised by itself."
        if not self.extractor:
            return ""
        what = (
            f"Inputs are the frozen features of {model} (weights {self.weights}) at {size} pixels"
        )
        if self.extractor.reads_texts:
            what = f"Texts are the frozen features of {model}, from their first {size} tokens"
        return f"{what}. Epsilon does not cover the data that it was trained on."

    def dataset(self, dataset: Dataset) -> Dataset:
        """The dataset with features in all its splits."""
        return self.scenario(Scenario(dataset, ())).dataset

    def scenario(self, scenario: Scenario) -> Scenario:
        """The scenario with features in its dataset and its test sets."""
        if not (extractor := self.extractor) or extractor.reads_texts:
            return scenario

        def plain(split: Split) -> Split:
            return split.with_inputs(extractor.features_of(split.x))

        change: Callable[[Split], Split] = plain
        if extractor.model == SCATTERNET:
            change = scattered = _Scattered(extractor, scenario, self.config, self._training)
            self._training.append(scattered.train)
        dataset, tests = scenario.dataset.changed(change), changed_sets(scenario.tests, change)
        return dataclasses.replace(scenario, dataset=dataset, tests=tests)


class _Scattered:
    """Gives one scenario's splits their ScatterNet features, which take 62 kB for a colour image.

    So the training rows' are held once and standardised in place, and test sets wait on disk.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        scenario: Scenario,
        config: ConfigDict,
        beside: Iterable[LazyRows],
    ) -> None:
        self._extractor, self._scenario, self._config = extractor, scenario, config
        features = extractor.features_of(scenario.dataset.train.x)
        self.train = SharedRows.of(features, self._draw_moments, beside)
        self._made = TemporaryCache()
        self._moments: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, split: Split) -> Split:
        if split is self._scenario.dataset.train:
            return split.with_inputs(self.train)
        features = self._extractor.features_of(split.x)

        def compute(numbers: np.ndarray) -> np.ndarray:
            self.train.read(np.arange(1))  # which draws the moments
            return self._standardized(features.read(numbers))

        def read(numbers: np.ndarray) -> np.ndarray:
            return self._made.get((features, numbers.tobytes()), lambda: compute(numbers))

        is_kept = split is self._scenario.dataset.validation  # it is read in every epoch
        rows = dataclasses.replace(features, read=compute if is_kept else read, is_kept=is_kept)
        return split.with_inputs(rows)

    def _draw_moments(self, features: Inputs) -> Inputs:
        train, config = self._scenario.dataset.train, self._config
        if mu := spent_mu(config):
            key = key_for(config.data.seed, self._scenario.name, "channel moments")
            channels = len(ORDERS) * (*train.x.shape, 1)[3]
            units = protected(config, train).units
            self._moments = private_moments(key, features, channels, units, mu)
        return lazy.transformed(features, lambda rows, _: self._standardized(rows))

    def _standardized(self, found: np.ndarray) -> np.ndarray:
        if self._moments:
            mean, scale = self._moments
            maps = found.reshape(len(found), -1, len(mean))  # a view, changed in place
            maps -= mean
            maps /= scale
        return found


def spent_mu(config: ConfigDict) -> float:
    """The Gaussian-DP cost of normalising the features, which every private run must cover."""
    features = config.features
    if checks.one_of("features.normalization", features.normalization, NORMALIZATIONS) == "row":
        return 0.0
    if features.model != SCATTERNET or config.get("tuning") != "free":
        raise DpshiftError(
            f"features.normalization=private is for a shift study with features.model={SCATTERNET} "
            "and tuning=free; set those, or leave it out"
        )
    sigma = features.noise_multiplier
    return math.sqrt(2) / checks.number("features.noise_multiplier", sigma, at_least=1e-3)


def mu_left(config: ConfigDict, epsilon: float) -> float:
    """The Gaussian-DP budget that `epsilon` leaves for a fit, once the features are paid for."""
    whole, spent = gaussian_mu(epsilon, config.delta), spent_mu(config)
    if spent >= whole:
        raise DpshiftError(
            f"normalising the features spends all of epsilon {epsilon:g}; raise it, or raise "
            "features.noise_multiplier"
        )
    return whole * math.sqrt(1 - (spent / whole) ** 2)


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
