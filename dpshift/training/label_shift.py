"""Label-shift correction: EM on the class shares of unlabelled rows, after a calibration."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize, special

from dpshift.checks import DpshiftError
from dpshift.training.losses import check_labels

_ROUNDS, _TOLERANCE = 500, 1e-6


def label_shift_correction(logits: Any, labels: Any) -> Callable[[Any], np.ndarray]:
    """Learns from a model's logits on labelled rows like its training rows, but held out from them.

    No guarantee covers those rows. The training rows are not read, so their epsilon stands.

    Returns:
      A function from the logits of a whole unlabelled set to log-probabilities under the class
      shares that it estimates for that set.
    """
    logits, labels = _checked(logits), np.asarray(labels)
    if len(labels) != len(logits):
        raise DpshiftError(f"there are {len(logits)} rows of logits and {len(labels)} labels")
    check_labels(labels, logits.shape[1])
    scale, bias = _calibration(logits, labels)
    source = special.softmax(scale * logits + bias, axis=1).mean(axis=0)

    def corrected(new_logits: Any) -> np.ndarray:
        calibrated = scale * _checked(new_logits, len(source)) + bias
        ratios = _share_ratios(special.softmax(calibrated, axis=1), source)
        return special.log_softmax(calibrated + np.log(ratios), axis=1)

    return corrected


def _checked(logits: Any, classes: int | None = None) -> np.ndarray:
    logits = np.asarray(logits, float)
    if (
        logits.ndim != 2
        or not len(logits)
        or logits.shape[1] != (classes or max(logits.shape[1], 2))
    ):
        raise DpshiftError(
            f"logits must be shaped (rows, {classes or 'classes'}), not {logits.shape}"
        )
    if not np.isfinite(logits).all():
        raise DpshiftError("the logits hold NaN or inf; the model may have diverged")
    return logits


def _calibration(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """A temperature and a bias for each class. EM is only as good as its probabilities."""
    spread = logits.std(axis=1).mean() or 1.0
    scaled, hits = logits / spread, np.eye(logits.shape[1])[labels]

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = special.log_softmax(point[0] * scaled + point[1:], axis=1)
        residuals = np.exp(log_p) - hits
        gradient = np.append((residuals * scaled).sum(), residuals.sum(axis=0))
        # A weak prior keeps it finite on few rows, or where a class is absent.
        return -(hits * log_p).sum() + point @ point / 200, gradient + point / 100

    start = np.append(1.0, np.zeros(logits.shape[1]))
    bounds = [(0, None), *[(None, None)] * logits.shape[1]]
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    return best[0] / spread, best[1:]


def _share_ratios(probabilities: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Each class's share over its source share. One row of prior keeps every ratio above 0."""
    ratios = np.ones_like(source)
    for _ in range(_ROUNDS):
        counts = ratios * (probabilities.T @ (1 / (probabilities @ ratios)))
        before, ratios = ratios, (counts / source + 1) / (len(probabilities) + 1)
        if np.abs(ratios - before).max() < _TOLERANCE:
            break
    return ratios
