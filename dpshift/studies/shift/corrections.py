"""Corrections: remedies applied after training. They read validation rows, and no training row."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies.shift import methods
from dpshift.studies.shift.methods import METHODS
from dpshift.studies.shift.scoring import Outputs, ScoredModel
from dpshift.training import corrections
from dpshift.training.corrections import label_shift_correction
from dpshift.training.trained import Trained

TITLES = {"label_shift": "label-shift correction", "last_layer": "last-layer retraining"}
DEFAULTS = {"last_layer": {"penalty": 1.0, "kernel": ""}}


def check(config: ConfigDict, dataset: Dataset, params: Any) -> None:
    """Refuses corrections that cannot work on this data, or on parameters of these shapes."""
    for name in config.corrections:
        if name in METHODS:
            raise DpshiftError(f"{name} is a way to train; move it from corrections to methods")
        checks.one_of("correction", name, TITLES)
        if dataset.is_regression:
            raise DpshiftError(f"{name} is for classifiers; take it out of corrections")
        if dataset.validation is None:
            raise DpshiftError(
                f"{name} learns from validation rows; raise train.validation_fraction"
            )
    if "last_layer" in config.corrections:
        checks.number("last_layer.penalty", config.last_layer.penalty, above=0)
        corrections.find_kernel(params, len(dataset.class_names), config.last_layer.kernel)


def corrected(
    key: jax.Array,
    config: ConfigDict,
    dataset: Dataset,
    outputs: Outputs,
    trained: Trained | None = None,
) -> list[ScoredModel]:
    """Fits each of the config's corrections to a model, and returns the corrected models to score.

    Last-layer retraining is left out unless the model is a network, given as `trained`.
    """
    names = [name for name in config.corrections if trained or name != "last_layer"]
    if not names or (rows := dataset.validation) is None:
        return []
    logits = outputs(rows.x)
    if not np.isfinite(logits).all():  # it diverged, and so scores n/a with any correction
        return [ScoredModel(outputs, name) for name in names]
    found = []
    if "label_shift" in names:
        found.append(ScoredModel(outputs, "label_shift", label_shift_correction(logits, rows.y)))
    if trained and "last_layer" in names:
        groups, section = methods.balance_groups(dataset, rows), config.last_layer
        retrained = corrections.retrain_last_layer(
            key, trained, (rows.x, rows.y), groups, **section
        )
        found.append(ScoredModel(retrained, "last_layer"))
    return found
