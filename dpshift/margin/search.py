"""Trains at every margin of a geometric grid, and picks one by noisy training error."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin import descent, projection
from dpshift.privacy import gaussian, keys
from dpshift.privacy.selection import noisy_argmin

CONVERSIONS = ("exact", "poster")


class MarginFit(NamedTuple):
    """The result of a search. The guarantee covers all of it.

    Attributes:
      weights: (features,) in the input space; predict the positive class where `x @ weights > 0`.
      margin: the chosen margin.
      dim: the dimension it was trained in.
      noisy_errors: each grid margin's count of training errors, plus noise.
    """

    weights: jax.Array
    margin: jax.Array
    dim: jax.Array
    noisy_errors: jax.Array


def margin_grid(n: int) -> np.ndarray:
    """The margins 1/n, 2/n, 4/n, ... below 1, and then 1."""
    n = checks.integer("n", n, at_least=1)
    return np.array([*(2**i / n for i in range((n - 1).bit_length())), 1.0])


def search_mu(epsilon: float, delta: float, conversion: str) -> float:
    """The whole search's budget in Gaussian DP."""
    exact = gaussian.gaussian_mu(epsilon, delta)
    if checks.one_of("conversion", conversion, CONVERSIONS) == "exact":
        return exact
    checks.number("epsilon, with the poster's conversion,", epsilon, below=8 * math.log(1 / delta))
    return epsilon / (2 * math.sqrt(2 * math.log(1 / delta)))


def margin_search(
    key: jax.Array,
    x: ArrayLike,
    y: ArrayLike,
    *,
    epsilon: float,
    delta: float = 1e-5,
    conversion: str = "exact",
    failure_probability: float = 0.05,
    max_steps: int = 1000,
) -> MarginFit:
    """An (epsilon, delta)-DP linear classifier that adapts to the data's margin.

    The unit is one row, a neighbour blanks one row, and the number of rows is public. Under `jit`
    the keyword arguments are static.

    Args:
      key: draws the projections and the noise. It must stay secret, and serve no other run.
      x: (n, features). Longer rows are scaled down to norm 1; rows that are not finite count as 0.
      y: (n,) labels: -1/+1, 0/1 or booleans.
      epsilon: the budget of the whole search, selection included.
      delta: the guarantee's delta.
      conversion: "exact" inverts Gaussian DP; "poster" is the source's looser formula.
      failure_probability: that some projection loses its margin. It affects accuracy alone.
      max_steps: the most descent steps for one margin.
    """
    keys.check_key(key)
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y)
    if x.ndim != 2 or y.shape != x.shape[:1] or x.size == 0:
        raise DpshiftError(f"x must be (n, features) and y (n,), not {x.shape} and {y.shape}")
    if not isinstance(y, jax.core.Tracer) and not np.isin(y, (-1, 0, 1)).all():
        raise DpshiftError("y must be -1/+1, 0/1 or booleans; pass `y == positive_class`")
    checks.number("failure_probability", failure_probability, above=0, below=1)
    checks.integer("max_steps", max_steps, at_least=1)
    (n, features), grid = x.shape, margin_grid(len(x))
    # Every margin pays for one descent and one score; mu composes in squares.
    mu = search_mu(epsilon, delta, conversion) / math.sqrt(2 * len(grid))
    dims = tuple(
        min(projection.projection_dim(margin, n, failure_probability / len(grid)), features)
        for margin in grid
    )
    steps = {dim: descent.descent_steps(n, dim, mu, max_steps) for dim in dims}
    return _search(key, x, y, mu, steps, dims)


@functools.partial(jax.jit, static_argnums=5)
def _search(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    mu: jax.Array,
    steps: dict[int, jax.Array],
    dims: tuple[int, ...],
) -> MarginFit:
    z = descent.clip_rows(x) * jnp.where(y > 0, 1, -1)[:, None]
    grid = jnp.asarray(margin_grid(len(z)), z.dtype)
    training_key, selection_key = jax.random.split(key)
    candidates = []
    # Margins too small to project share the identity, and advance as columns of one product.
    for dim, group in itertools.groupby(range(len(dims)), dims.__getitem__):
        members = np.array(list(group))
        matrix_key, noise_key = jax.random.split(jax.random.fold_in(training_key, members[0]))
        projected = descent.clip_rows(projection.jl_project(matrix_key, z, dim))
        trained = descent.noisy_descent(noise_key, projected, grid[members] / 3, mu, steps[dim])
        candidates += [projection.back_project(matrix_key, w, z.shape[1]) for w in trained.T]
    weights = jnp.stack(candidates)
    # A blank row counts for nothing, so that removing a row moves each count by at most 1.
    errors = jnp.sum((z @ weights.T <= 0) & z.any(axis=1, keepdims=True), axis=0)
    best, noisy_errors = noisy_argmin(selection_key, errors, mu)
    return MarginFit(weights[best], grid[best], jnp.array(dims)[best], noisy_errors)
