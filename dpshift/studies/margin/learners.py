"""The two adaptive-margin methods as every experiment runs them, and how a model is scored."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.margin.search import margin_search_at_mu, search_mu
from dpshift.privacy.accounting import gaussian_mu, gaussian_total_variation
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.units import Units
from dpshift.studies import metrics
from dpshift.studies.base import Row

ADAPTIVE = ("default", "paper")


def budget(method: str, epsilon: float, config: ConfigDict) -> float:
    """Returns the mu of Gaussian DP that `method` gets for this epsilon."""
    if method == "paper":
        return search_mu(epsilon, config.delta, config.margin.conversion)
    return gaussian_mu(epsilon, config.delta)


def guarantee(method: str, epsilon: float, config: ConfigDict, person: str | None = None) -> Row:
    """Returns a fit's guarantee as columns of the results. Without `person` the unit is a row."""
    mu = budget(method, epsilon, config)
    return Guarantee(epsilon, config.delta, "Gaussian DP", unit_name(person)).as_record() | {
        "tv_add_remove": gaussian_total_variation(mu),
        "tv_replace_one": gaussian_total_variation(2 * mu),
    }


def fit(
    key: jax.Array,
    method: str,
    x: Any,
    y: np.ndarray,
    epsilon: float,
    config: ConfigDict,
    units: Units | None = None,
) -> tuple[LinearModel, dict[str, float]]:
    """Fits one of the `ADAPTIVE` methods to labels of 0 and 1.

    Returns the model, and what the method chose for itself, by the names of its metrics. The
    paper's method runs as published, with no part of its budget spent on probabilities.
    """
    mu, units = budget(method, epsilon, config), units or Units(len(y))
    if method == "paper":
        weights, most = None if units.index is None else units.counted(1), config.margin.max_steps
        found = margin_search_at_mu(
            key, x, y, mu=mu, row_weights=weights, max_steps=most, count=units.count
        )
        chosen = {"margin": float(found.margin), "projection_dim": int(found.dim)}
        return LinearModel.of_hyperplanes(found.weights), chosen
    model = fit_linear(key, x, y, classes=2, mu=mu, units=units)
    return model, {"margin": float(model.margin)}


def measure(metric: str, scores: np.ndarray, y: np.ndarray) -> float:
    """Computes a metric from one score for each row, which is positive for class 1."""
    return metrics.measure(metric, np.column_stack([np.zeros(len(y)), scores]), y)
