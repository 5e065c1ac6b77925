"""The noisy score by which a search picks its winner. Higher is better."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.lazy import Inputs
from dpshift.privacy import keys, scores
from dpshift.release.rows import Rows
from dpshift.training.network import Network
from dpshift.training.trained import batched_outputs

SCORES = ("auto", "accuracy", "auc")
# A name, or a function from one example's output and label to a merit between 0 and 1.
Score = str | Callable[[jax.Array, jax.Array], jax.Array]


def checked(
    score: Score, classes: int | None, output: jax.ShapeDtypeStruct, y: np.ndarray
) -> Score:
    """`output` is the model's for one example. "auto" becomes the score that it stands for."""
    if callable(score):
        merit = jax.eval_shape(score, output, np.zeros_like(y[0]))
        if getattr(merit, "shape", None) != ():
            raise DpshiftError("score must return one number from 0 to 1, for one example")
        return score
    checks.one_of("score", score, SCORES)
    if classes is None:
        raise DpshiftError(
            "tuning with your own loss needs classes, or as score a function from one example's "
            "output and label to a merit between 0 and 1"
        )
    if score == "auc" and classes > 2:
        raise DpshiftError("the score auc needs two classes; use accuracy")
    # Accuracy cannot tell candidates apart where a class is rare, and whether one is, is private.
    return score if score != "auto" else "auc" if classes == 2 else "accuracy"


def name(score: Score) -> str:
    return "merit" if callable(score) else score


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    network: Network

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
        return jax.vmap(lambda row: self.network.of_one(variables, row))(x)


def separate_outputs(network: Network, variables: Any, x: Inputs) -> np.ndarray:
    """Each row alone, as in training. A model that mixes a batch would let one move many scores."""
    return batched_outputs(Network(_RowByRow(network)), variables, x)


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """One for each class. A single output is the logit of the second of two."""
    logits = np.asarray(outputs, float).reshape(len(outputs), np.prod(outputs.shape[1:], dtype=int))
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def noisy(score: Score, outputs: np.ndarray, rows: Rows, mu: float) -> float:
    key = keys.secret_key()
    if callable(score):
        # Under `vmap` a row's merit cannot depend on any other row.
        merits = np.asarray(jax.vmap(score)(jax.device_put(outputs), jnp.asarray(rows.y)))
    elif score == "auc":
        with np.errstate(invalid="ignore"):
            log_odds = np.diff(as_logits(outputs))[:, 0]
        return scores.noisy_auc(key, log_odds, rows.y, rows.units, mu)
    else:
        merits = as_logits(outputs).argmax(axis=1) == rows.y
    return float(scores.noisy_mean(key, merits, rows.units, mu))
