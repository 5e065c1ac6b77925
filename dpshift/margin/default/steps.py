"""The steps of the default method: Nesterov momentum on the logistic loss, with clipped gradients.

For dense rows `descend` is one pure, jitted function, which runs on any device. Sparse rows take
the same steps in SciPy. Both add up in float64: a float32 sum of n rows can be off by n^2 / 2^24
rows, and the noise allows for only a ten-thousandth of one.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import hardware
from dpshift.margin.default.preprocessing import PreprocessedRows
from dpshift.privacy import noise
from dpshift.privacy.units import Units

MOMENTUM = 0.9
_CPU_BLOCK_CELLS, _BLOCK_CELLS = 2**16, 2**24  # that are in float64 at a time

Array = Any  # of NumPy or of JAX


class StepSettings(NamedTuple):
    """What several descents that run side by side keep fixed.

    Attributes:
      clips, step_sizes: (descents, 1).
      start: (columns,) log-odds that every score is on top of.
      constant: a last feature of every row, which stands in for the intercept.
      mu, grid: the budget of one step, and the spacing to which its noisy sum is rounded.
    """

    clips: Array
    step_sizes: Array
    start: Array
    constant: float
    mu: float
    grid: float


class RowLabels(NamedTuple):
    """Each row's class number, its weight in the loss, and its length with the constant."""

    y: Array
    weights: Array
    lengths: Array


class MomentumState(NamedTuple):
    """The (features + 1, descents, columns) weights, their velocity, and their running averages."""

    w: Array
    velocity: Array
    averages: Array

    @property
    def ahead(self) -> Array:
        """Where Nesterov's method takes the gradient."""
        return self.w + MOMENTUM * self.velocity

    def updated(self, noisy: Array, in_averages: Array, settings: StepSettings) -> "MomentumState":
        """Takes one step, and adds the new weights to each average with its share."""
        descents = len(settings.clips)
        step = settings.step_sizes * settings.clips * math.sqrt(descents) * noisy
        w = self.w + (velocity := MOMENTUM * self.velocity + step)
        return MomentumState(w, velocity, self.averages + in_averages[:, None, None, None] * w)


class RowBlocks(NamedTuple):
    """Dense rows in blocks of equal size, with each row's person if there are persons.

    The rows that fill the last block have no weight.
    """

    x: Array
    labels: RowLabels
    persons: Array | None

    @classmethod
    def of(cls, rows: PreprocessedRows, labels: RowLabels, units: Units) -> "RowBlocks":
        """Copies the rows to the device. Call it where float64 is enabled."""
        cells, count = _CPU_BLOCK_CELLS if hardware.is_cpu() else _BLOCK_CELLS, len(rows.head)
        # Powers of two let tables of about one size share a compiled program.
        size = 2 ** math.ceil(math.log2(min(max(cells / rows.width, 64), max(count, 256))))
        padded = max(math.ceil(count / size), 1) * size

        def blocks(values: np.ndarray) -> np.ndarray:
            return np.pad(values, (0, padded - count)).reshape(-1, size)

        x = np.zeros((padded, rows.width), np.float32)
        np.concatenate([rows.head, rows.tail], axis=1, out=x[:count])
        persons = None
        if units.index is not None:
            persons = blocks(np.unique(units.index, return_inverse=True)[1])
        parts = x.reshape(-1, size, rows.width), RowLabels(*map(blocks, labels)), persons
        return jax.device_put(cls(*parts))


def _clipped_errors(
    xp: Any, products: Array, w: Array, labels: RowLabels, settings: StepSettings
) -> tuple[Array, Array]:
    """Returns (rows, descents, columns) errors, and the norms, at most 1, of their gradients."""
    columns = w.shape[2]
    scores = products.reshape(-1, *w.shape[1:]) + settings.constant * w[-1] + settings.start
    if columns == 1:
        errors = labels.y[:, None, None] - (1 + xp.tanh(scores / 2)) / 2
    else:
        odds = xp.exp(scores - scores.max(axis=2, keepdims=True))
        is_label = labels.y[:, None, None] == xp.arange(columns)
        errors = is_label - odds / odds.sum(axis=2, keepdims=True)
    sizes = xp.sqrt((errors**2).sum(axis=2)) * labels.lengths[:, None]
    factors = labels.weights[:, None] / xp.maximum(sizes, settings.clips[:, 0])
    return errors * factors[..., None], sizes * factors


def _with_constant(xp: Any, sums: Array, errors: Array, settings: StepSettings) -> Array:
    """Completes a gradient sum. A unit moves it by at most 1 over all the descents together."""
    last = settings.constant * errors.sum(axis=0, keepdims=True)
    total = xp.concatenate([sums.reshape(-1, *errors.shape[1:]), last])
    return total / math.sqrt(len(settings.clips))


def sparse_sum(
    w: np.ndarray, rows: PreprocessedRows, labels: RowLabels, units: Units, settings: StepSettings
) -> np.ndarray:
    """Returns minus the sum of the clipped gradients at `w`, over the clip norm."""
    products = rows.scores(w[:-1].reshape(rows.width, -1))
    errors, sizes = _clipped_errors(np, products, w, labels, settings)
    if units.index is not None:
        errors *= np.stack([units.weights(own) for own in sizes.T], axis=1)[..., None]
    sums = rows.weighted_sum(errors.reshape(len(errors), w[0].size))
    return _with_constant(np, sums, errors, settings)


def _dense_sum(w: jax.Array, blocks: RowBlocks, settings: StepSettings) -> jax.Array:
    """`sparse_sum` for dense rows. Persons need a first pass, to add up their rows' norms."""

    def clipped(block: RowBlocks) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = block.x.astype(jnp.float64)
        products = x @ w[:-1].reshape(x.shape[1], -1)
        return x, *_clipped_errors(jnp, products, w, block.labels, settings)

    if blocks.persons is not None:
        sizes = jax.lax.map(lambda block: clipped(block)[2], blocks)
        of_persons = jnp.zeros((blocks.persons.size, w.shape[1])).at[blocks.persons].add(sizes)

    def add(total: jax.Array, block: RowBlocks) -> tuple[jax.Array, None]:
        x, errors, _ = clipped(block)
        if block.persons is not None:
            errors /= jnp.maximum(of_persons[block.persons], 1)[..., None]
        sums = (errors.reshape(len(x), -1).T @ x).T
        return total + _with_constant(jnp, sums, errors, settings), None

    return jax.lax.scan(add, jnp.zeros_like(w), blocks)[0]


@jax.jit
def descend(
    normals: jax.Array,
    state: MomentumState,
    blocks: RowBlocks,
    settings: StepSettings,
    in_averages: jax.Array,
    steps: int,
) -> tuple[MomentumState, jax.Array, jax.Array]:
    """Takes noisy steps on dense rows. Call it where float64 is enabled.

    Args:
      normals: each step's noise from `noise.host_normals`, so that dense and sparse rows get the
        same model from one key.
      state, blocks, settings: the weights so far, the rows, and what stays fixed.
      in_averages: each step's share in each average.
      steps: how many to take, up to the length of `normals`. Another number needs no compilation.

    Returns:
      The new state, and for the audit the last step's exact and noisy sums.
    """

    def step(number: jax.Array, carried: tuple) -> tuple[MomentumState, jax.Array, jax.Array]:
        total = _dense_sum(carried[0].ahead, blocks, settings)
        noisy = noise.with_normals(jnp, total, normals[number], settings.mu, settings.grid)
        return carried[0].updated(noisy, in_averages[number], settings), total, noisy

    return jax.lax.fori_loop(0, steps, step, (state, state.w, state.w))
