"""The hyperparameters of a release: a search's grid, and its trials' scores."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.privacy import keys, scores
from dpshift.privacy.plan import Plan
from dpshift.privacy.search import Search
from dpshift.release.account import MOST_CANDIDATES, Candidate
from dpshift.release.defaults import Defaults, Scale
from dpshift.release.network_model import as_logits
from dpshift.release.rows import PrivateRows
from dpshift.training import batches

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
    clip_norms: tuple[float | None, ...]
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
            (None,) if clip_norm is None else _values("clip_norm", clip_norm),
            (None,) if batch_size is None else _values("batch_size", batch_size),
            optimizer,
        )
        if len(grid) > MOST_CANDIDATES:
            raise DpshiftError(f"that is {len(grid)} candidates; try at most {MOST_CANDIDATES}")
        return grid

    def __len__(self) -> int:
        return len(self.learning_rates) * len(self.clip_norms) * len(self.batch_sizes)

    @property
    def needs_scale(self) -> bool:
        """Whether the learning rate is left to dpshift, so that a probe is of use."""
        return self.optimizer is None and self.learning_rates == (None,)

    @property
    def _points(self) -> list[tuple[float | None, ...]]:
        return list(itertools.product(self.learning_rates, self.clip_norms, self.batch_sizes))

    def search(
        self, epsilon: float, epochs: float, count: int, defaults: Defaults, **shared: Any
    ) -> Search:
        """Returns a plan for each combination, with the least noise at which all meet `epsilon`.

        `count` is the number of training units, and `shared` are further arguments of `Plan`. No
        guarantee depends on a clip norm, so a default one stands at 1 until `candidates` sets it.
        """
        plans = [
            Plan(
                num_examples=count,
                batch_size=size or defaults.batch_size,
                epochs=epochs,
                noise_multiplier=1.0,
                clip_norm=clip_norm or 1.0,
                spent_mu=defaults.probe.mu if defaults.probe else 0.0,
                **shared,
            )
            for _, clip_norm, size in self._points
        ]
        return Search.for_epsilon(epsilon, plans)

    def candidates(self, search: Search, scale: Scale) -> list[Candidate]:
        """Returns each plan of `search` with its clip norm and its learning rate."""
        found = []
        for plan, (rate, clip_norm, _) in zip(search.plans, self._points, strict=True):
            plan = dataclasses.replace(plan, clip_norm=clip_norm or scale.clip_norm)
            found.append(Candidate(plan, scale.learning_rate(plan) if self.needs_scale else rate))
        return found


def _values(name: str, given: Any) -> tuple[float, ...]:
    is_list = isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1
    values = [checks.number(name, value, above=0) for value in (given if is_list else [given])]
    if not values:
        raise DpshiftError(f"{name} is an empty list; give it one value or more")
    return tuple(dict.fromkeys(values))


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
