"""The two adaptive-margin methods, as every experiment of the study runs them."""

from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift.margin.fit import fit_linear
from dpshift.margin.search import margin_search_at_mu, search_mu
from dpshift.privacy.accounting import gaussian_mu, gaussian_total_variation
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.units import Units
from dpshift.studies.base import Row

ADAPTIVE = ("default", "paper")


class Fitted(NamedTuple):
    """Predicts class 1 where the score is positive. `chosen` is what the method picked itself."""

    weights: np.ndarray
    intercept: float
    chosen: dict[str, float]

    def scores(self, x: Any) -> np.ndarray:
        return np.asarray(x @ self.weights) + self.intercept

    def accuracy(self, x: Any, y: np.ndarray) -> float:
        return float(np.mean((self.scores(x) > 0) == y))


def budget(method: str, epsilon: float, config: ConfigDict) -> float:
    if method == "paper":
        return search_mu(epsilon, config.delta, config.margin.conversion)
    return gaussian_mu(epsilon, config.delta)


def guarantee(method: str, epsilon: float, config: ConfigDict, person: str | None = None) -> Row:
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
) -> Fitted:
    mu, units = budget(method, epsilon, config), units or Units(len(y))
    if method == "paper":
        weights, most = None if units.index is None else units.counted(1), config.margin.max_steps
        found = margin_search_at_mu(
            key, x, y, mu=mu, row_weights=weights, max_steps=most, count=units.count
        )
        chosen = {"margin": float(found.margin), "projection_dim": int(found.dim)}
        return Fitted(np.asarray(found.weights), 0.0, chosen)
    model = fit_linear(key, x, y, classes=2, mu=mu, units=units)
    intercept = float(model.intercept[0] - model.cut[0])
    return Fitted(model.weights[:, 0], intercept, {"margin": float(model.margin)})
