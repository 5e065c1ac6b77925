"""The probe: a private look at the size of the gradients, from which a release's defaults follow.

Noise of deviation t on every parameter moves an example's loss by about t times the norm of its
gradient. Runs do best where that is about the loss of a model that knows nothing. A deep model's
gradients grow with t, so the probe measures them at the start and at a few values of t.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.data import lazy
from dpshift.margin.calibration import interpolated_counts
from dpshift.privacy import clipping, keys, noise
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units
from dpshift.training import batches, sizing
from dpshift.training.objective import Frozen, Objective
from dpshift.training.problem import Problem

# The values of t after 0, as shares of the one that the starting gradients would allow.
_RUNGS = (1 / 16, 1 / 4, 1.0)
_HISTOGRAMS = 2 + len(_RUNGS)  # with those of the starting losses and gradients
_OCTAVES = np.arange(-24, 41)  # the bins of a size's logarithm
_VISIBLE = 3.5  # deviations of noise, which an empty bin seldom reaches
_CLARITY, _LEAST_CLARITY = 40, 16  # ratios of a histogram's units to the noise on one bin
_MOST_MU = 0.3  # of the release's, which then has 5% more noise
_FEWEST_UNITS, _MOST_UNITS, _UNITS_AN_EPOCH = 512, 4096, 1 / 40


class Sizes(NamedTuple):
    """A typical row's starting loss, and its gradient's norm under noise that moves it as much."""

    loss: float
    norm: float


class Probe(NamedTuple):
    """What a probe reads and costs. Both follow from public numbers.

    Attributes:
      rate: the probability with which a unit takes part.
      mu: the Gaussian-DP cost of all its histograms. It takes no credit for the sampling.
    """

    rate: float
    mu: float

    @classmethod
    def of(
        cls, count: int, epochs: float, epsilon: float, delta: float, trials: int
    ) -> Self | None:
        """The probe of a release on `count` units, each of whose `trials` is charged for it.

        None if so few units would not show through the noise that the budget affords.
        """
        share = _MOST_MU * gaussian_mu(epsilon, delta) / math.sqrt(trials * _HISTOGRAMS)
        wanted = np.clip(count * epochs * _UNITS_AN_EPOCH, _FEWEST_UNITS, _MOST_UNITS)
        size = min(count, max(float(wanted), _CLARITY / share))
        each = min(_CLARITY / size, share)
        mu = float(f"{each * math.sqrt(_HISTOGRAMS):.3g}")
        return cls(size / count, mu) if size * each >= _LEAST_CLARITY else None

    def sizes(
        self, key: jax.Array, problem: Problem, units: Units, loss: float | None
    ) -> Sizes | None:
        """Measures the sizes, with `mu`-GDP for `units`. None if the noise hides them.

        Args:
          key: a secret key.
          problem: the model and its training rows.
          units: whose each of those rows is.
          loss: that of a model that knows nothing, if it is public.
        """
        sample_key, loss_key, *noise_keys = jax.random.split(key, 2 + _HISTOGRAMS)
        is_drawn = units.drawn(sample_key, self.rate)
        measured = _measurer(keys.ordinary(loss_key), problem, np.flatnonzero(is_drawn))
        weights, mu = units.counted(1)[is_drawn], self.mu / math.sqrt(_HISTOGRAMS)

        def typical(values: np.ndarray) -> float | None:
            return noisy_typical(noise_keys.pop(), values, weights, mu)

        first_losses, first_norms = measured(0.0)
        loss, norm = loss or typical(np.abs(first_losses)), typical(first_norms)
        if not (loss and norm):
            return None
        stddevs, norms = [rung * loss / norm for rung in _RUNGS], [norm]
        for stddev in stddevs:
            # Where the noise saturates a loss, its gradient vanishes; that is no room for more.
            norms.append(max(typical(measured(stddev)[1]) or 0, norms[-1]))
            if stddev * norms[-1] >= loss:
                break
        moves = np.multiply(stddevs[: len(norms) - 1], norms[1:])
        return Sizes(loss, math.exp(np.interp(math.log(loss), np.log(moves), np.log(norms[1:]))))


def noisy_typical(
    key: jax.Array, sizes: np.ndarray, weights: np.ndarray, mu: float
) -> float | None:
    """Returns about the median of the positive `sizes`, or None if the noise hides them.

    It is read off one histogram, and is mu-GDP if each unit's `weights` add up to at most 1.
    """
    is_counted = np.isfinite(sizes) & (sizes > 0)
    octaves = np.log2(np.where(is_counted, sizes, 1))
    # A row's weight is split between the two bins around it, which keeps the bins' mean exact.
    totals = interpolated_counts(octaves - _OCTAVES[0], weights * is_counted, len(_OCTAVES))
    counts = noise.release(key, totals.astype(float), mu)
    counts = np.where(counts > _VISIBLE / mu, counts, 0)
    if counts.sum() < 2.5 * _VISIBLE / mu:  # so that bins of pure noise never hold the median
        return None
    median = _OCTAVES[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    return float(2 ** np.average(_OCTAVES, weights=counts * (np.abs(_OCTAVES - median) <= 2)))


def _measurer(key: jax.Array, problem: Problem, rows: np.ndarray) -> Callable[[float], np.ndarray]:
    """Returns a function from the noise on the parameters to these rows' losses and norms.

    `key` must be secret. A row's dropout goes by its position, which another person's rows shift.
    """
    variables = problem.initial(jax.random.key(0))
    frozen = Frozen.resolve(problem.fixed, variables)
    objective = Objective(problem.loss, frozen, False, True, problem.method)
    cost = sizing.footprint(objective, variables, batches.example(problem.data))
    size = sizing.chunk_size(cost, _FEWEST_UNITS, _MOST_UNITS)
    resident, streams = batches.split(problem.data)
    chunks = np.resize(rows, (-(-len(rows) // size), size))

    def measured(stddev: float) -> np.ndarray:
        moved = _moved(jax.random.key(1), frozen, variables, stddev)  # a public direction
        parts = [
            np.asarray(_sizes(key, objective, moved, resident, lazy.read(streams, chunk), chunk))
            for chunk in chunks
        ]
        return np.reshape(parts, (-1, 2))[: len(rows)].T.astype(float)

    return measured


@functools.partial(jax.jit, static_argnums=1)
def _moved(key: jax.Array, frozen: Frozen, variables: Any, stddev: float) -> Any:
    trainable = frozen.trainable(variables)
    direction = optax.tree.random_like(key, trainable)
    return frozen.merged(optax.tree.add_scale(trainable, stddev, direction), variables)


@functools.partial(jax.jit, static_argnums=1)
def _sizes(
    key: jax.Array, objective: Objective, variables: Any, resident: Any, fetched: Any, rows: Any
) -> jax.Array:
    def loss(trainable: Any, keyed_example: Any) -> jax.Array:
        return objective.loss(objective.frozen.merged(trainable, variables), *keyed_example)[0]

    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    batch = batches.gather(resident, fetched, jnp.asarray(rows)), row_keys
    trainable, method = objective.frozen.trainable(variables), objective.method or "auto"
    _, info = clipping.clipped_grad_sum(loss, trainable, batch, method=method)
    return jnp.stack([info.losses, info.norms], axis=1)
