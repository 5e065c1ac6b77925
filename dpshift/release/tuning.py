"""The hyperparameters of a release: their defaults, a search's grid, and its trials' scores.

The defaults follow from public numbers alone, so they cost no budget.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.privacy import keys, scores
from dpshift.privacy.plan import Plan, steps_for
from dpshift.privacy.search import Search
from dpshift.release.account import MOST_CANDIDATES, Candidate
from dpshift.release.network_model import as_logits
from dpshift.release.rows import PrivateRows
from dpshift.training import batches

_MOMENTUM = 0.9
_BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 25, 256, 4096
# The default learning rate lets a whole run leave noise of this standard deviation on a parameter.
# The three tuned CNNs of Tramer and Boneh (2021) have 0.05 to 0.12.
_TOTAL_NOISE = 0.1
_LONGEST_STEP = 0.4  # learning rate times clip norm; with little noise, longer steps overshoot

WORST_GROUP = "worst_group_accuracy"
SCORES = ("auto", "accuracy", "auc", WORST_GROUP)
# A name, or a function from one example's output and label to a merit between 0 and 1.
Score = str | Callable[[jax.Array, jax.Array], jax.Array]
Optimizer: TypeAlias = (
    Callable[[float], optax.GradientTransformation] | optax.GradientTransformation
)


@dataclasses.dataclass(frozen=True)
class CandidateGrid:
    """The values to try of each hyperparameter. None stands for the default."""

    learning_rates: tuple[float | None, ...]
    clip_norms: tuple[float, ...]
    batch_sizes: tuple[float | None, ...]
    optimizer: Optimizer | None

    @classmethod
    def checked(
        cls, learning_rate: Any, clip_norm: Any, batch_size: Any, optimizer: Any
    ) -> "CandidateGrid":
        """Checks these arguments of `release_model`. The first three are a value or several."""
        if hasattr(optimizer, "update"):
            if learning_rate is not None:
                raise DpshiftError(
                    "this optimizer has its learning rate already; pass a function such as "
                    "optax.adam, or leave learning_rate out"
                )
        elif optimizer is not None and not (callable(optimizer) and learning_rate is not None):
            raise DpshiftError(
                "optimizer must be like optax.adam(0.01), or like optax.adam with a learning_rate"
            )
        grid = cls(
            (None,) if learning_rate is None else _values("learning_rate", learning_rate),
            _values("clip_norm", clip_norm),
            (None,) if batch_size is None else _values("batch_size", batch_size),
            optimizer,
        )
        if len(grid) > MOST_CANDIDATES:
            raise DpshiftError(f"that is {len(grid)} candidates; try at most {MOST_CANDIDATES}")
        return grid

    def __len__(self) -> int:
        return len(self.learning_rates) * len(self.clip_norms) * len(self.batch_sizes)

    def calibrated(
        self, epsilon: float, delta: float, epochs: float, count: int, **shared: Any
    ) -> list[Candidate]:
        """Returns every combination, with the least noise at which the search meets `epsilon`.

        `count` is the number of training units, and `shared` are further arguments of `Plan`.
        """
        usual = np.clip(count // _BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH)
        sizes = [size or min(int(usual), count) for size in self.batch_sizes]
        points = list(itertools.product(self.learning_rates, self.clip_norms, sizes))
        plans = [
            Plan(
                num_examples=count,
                batch_size=size,
                steps=steps_for(epochs, count, size),
                noise_multiplier=1.0,
                clip_norm=clip_norm,
                delta=delta,
                **shared,
            )
            for _, clip_norm, size in points
        ]
        return [
            Candidate(plan, rate if rate or self.optimizer else _default_rate(plan))
            for plan, (rate, _, _) in zip(
                Search.for_epsilon(epsilon, plans).plans, points, strict=True
            )
        ]


def _values(name: str, given: Any) -> tuple[float, ...]:
    is_list = isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1
    values = [checks.number(name, value, above=0) for value in (given if is_list else [given])]
    if not values:
        raise DpshiftError(f"{name} is an empty list; give it one value or more")
    return tuple(dict.fromkeys(values))


def momentum_sgd(learning_rate: Any) -> optax.GradientTransformation:
    """Returns the default optimiser of a release."""
    return optax.sgd(learning_rate, momentum=_MOMENTUM)


def _default_rate(plan: Plan) -> float:
    """Returns the highest rate for `momentum_sgd` within `_TOTAL_NOISE` and `_LONGEST_STEP`."""
    stddev = plan.noise_multiplier * plan.clip_norm
    noise_at_rate_1 = stddev * math.sqrt(plan.steps) / (plan.batch_size * (1 - _MOMENTUM))
    return float(f"{min(_TOTAL_NOISE / noise_at_rate_1, _LONGEST_STEP / plan.clip_norm):.3g}")


def checked_score(
    score: Score, classes: int | None, output: jax.ShapeDtypeStruct, rows: PrivateRows
) -> Score:
    """Checks that `score` suits the model, and replaces "auto" by the score that it stands for.

    Args:
      score: as the user gave it.
      classes: their number, if the model has any.
      output: the shape of the model's output for one example.
      rows: of which only the labels' shape and type are used, and whether there are groups.
    """
    if callable(score):
        merit = jax.eval_shape(score, output, batches.example(rows.y))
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
    if score == WORST_GROUP and not rows.groups:
        raise DpshiftError(f"the score {score} needs groups or classes to balance; use accuracy")
    if score == "auto" and rows.groups:  # an average would choose the least balanced model
        return WORST_GROUP
    # Accuracy cannot tell candidates apart where a class is rare, and whether one is, is private.
    return score if score != "auto" else "auc" if classes == 2 else "accuracy"


def score_name(score: Score) -> str:
    """Returns what the privacy statement calls this score."""
    return "merit" if callable(score) else score


def noisy_score(score: Score, outputs: np.ndarray, rows: PrivateRows, mu: float) -> float:
    """Scores a trial's `outputs` on the held-out `rows`, with mu-GDP. Higher is better."""
    key = keys.secret_key()
    if callable(score):
        # Under `vmap` a row's merit cannot depend on any other row.
        merits = np.asarray(
            jax.vmap(score)(*jax.device_put((outputs, lazy.read(rows.y, slice(None)))))
        )
    elif score == "auc":
        with np.errstate(invalid="ignore"):
            log_odds = np.diff(as_logits(outputs))[:, 0]
        return scores.noisy_auc(key, log_odds, rows.y, rows.units, mu)
    else:
        merits = as_logits(outputs).argmax(axis=1) == rows.y
    if score == WORST_GROUP:
        assert rows.groups
        names, index = rows.groups
        means = scores.noisy_mean(key, merits, rows.units, mu, index, len(names))
        return float(min(means[~np.isnan(means)], default=0))  # of those that the noise shows
    return float(scores.noisy_mean(key, merits, rows.units, mu))
