"""The paper's algorithm: train at every margin of a grid, and pick one by noisy training error.

This is not a `privacy.search.Search`, which scores on held-out units so that training and scoring
can each spend the whole budget. Here the rows that trained the candidates also score them, so all
descents and all scores split one Gaussian-DP budget. It is also one pure function, which compiles.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin import descent, projection
from dpshift.margin.projection import Projection
from dpshift.margin.rows import clip_rows, clip_sparse_rows
from dpshift.privacy import accounting, keys
from dpshift.privacy.clipping import summation
from dpshift.privacy.scores import noisy_argmin

CONVERSIONS = ("exact", "poster")
# Of the dense float32 copy that a projection makes of sparse rows: 2 GiB.
_MOST_PROJECTED_ENTRIES = 2**29


# Pickled estimators name this class, so its module, its name and its fields must stay.
class MarginFit(NamedTuple):
    """The result of `margin_search`. The search's guarantee covers every field.

    Attributes:
      weights: (features,) in the input space. Predict the positive class where `x @ weights > 0`.
      margin: the chosen margin, one of `margin_grid`.
      dim: the dimension that the chosen model was trained in.
      noisy_errors: each grid margin's count of training errors, plus noise.
      projection_seed: the seed of `projection`.
      padded_weights: `projected_weights` and then zeros, since shapes are fixed under `jit`.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> x = np.random.default_rng(0).normal(size=(200, 5)) / 3
      >>> fit = dpshift.margin_search(dpshift.secret_key(), x, x[:, 0] > 0, epsilon=1.0)
      >>> projected = fit.projection.apply(x)
      >>> np.allclose(projected @ fit.projected_weights, x @ fit.weights, atol=1e-4)
      True
    """

    weights: jax.Array
    margin: jax.Array
    dim: jax.Array
    noisy_errors: jax.Array
    projection_seed: jax.Array
    padded_weights: jax.Array

    @property
    def projection(self) -> Projection:
        """The `Projection` that the chosen model was trained under."""
        return Projection(np.asarray(self.projection_seed), int(self.dim), len(self.weights))

    @property
    def projected_weights(self) -> jax.Array:
        """The (dim,) weights as trained: `projection.apply(x)` times these is `x @ weights`."""
        return self.padded_weights[: int(self.dim)]


def margin_grid(n: int) -> np.ndarray:
    """Returns the margins that `margin_search` tries.

    Args:
      n: the number of rows.

    Returns:
      1/n, 2/n, 4/n, ... while they are below 1, and then 1.

    Example:
      >>> import dpshift
      >>> dpshift.margin_grid(10).tolist()
      [0.1, 0.2, 0.4, 0.8, 1.0]
    """
    n = checks.integer("n", n, at_least=1)
    return np.array([*(2**i / n for i in range((n - 1).bit_length())), 1.0])


def search_mu(epsilon: float, delta: float, conversion: str) -> float:
    """Converts a whole search's budget to Gaussian DP, by one of `CONVERSIONS`."""
    exact = accounting.gaussian_mu(epsilon, delta)
    if checks.one_of("conversion", conversion, CONVERSIONS) == "exact":
        return exact
    checks.number("epsilon, with conversion='poster',", epsilon, below=8 * math.log(1 / delta))
    return epsilon / (2 * math.sqrt(2 * math.log(1 / delta)))


def margin_search(
    key: jax.Array,
    x: Any,
    y: ArrayLike,
    *,
    epsilon: float,
    delta: float = 1e-5,
    conversion: str = "exact",
    failure_probability: float = 0.05,
    max_steps: int = 1000,
) -> MarginFit:
    """Trains a private linear classifier that adapts to the data's margin, with nothing to tune.

    This is the algorithm of Wang, Zhu and Wang, "Adapting to Linear Separable Subsets with
    Large-Margin in Differentially Private Learning". For each margin of `margin_grid` it projects
    the rows and runs noisy descent on the hinge loss. It keeps the model with the fewest training
    errors, after noise. There is no intercept; add a constant column for one.

    With a secret key the whole result is (epsilon, delta)-DP. The unit is one row, a neighbour
    blanks one row, and the number of rows is public. The function is pure; under `jit` its keyword
    arguments are static.

    Args:
      key: draws the projections and the noise. A guarantee needs a `secret_key()` that serves
        no other call.
      x: (n, features), dense or, outside `jit`, SciPy sparse. Longer rows are scaled down to norm
        1; rows that are not finite count as 0.
      y: (n,) labels: -1/+1, 0/1 or booleans.
      epsilon: the budget of the whole search, selection included.
      delta: the guarantee's delta.
      conversion: how the budget becomes Gaussian DP. "exact" inverts its privacy curve; "poster"
        is the looser formula of the paper's poster, which adds more noise.
      failure_probability: the chance that some projection loses its margin. It affects accuracy,
        and never privacy.
      max_steps: the most descent steps for one margin.

    Returns:
      A `MarginFit`, which predicts the positive class where `x @ fit.weights > 0`.

    Raises:
      DpshiftError: if an argument is malformed, or sparse rows are too many to project.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> x = np.random.default_rng(0).normal(size=(200, 5)) / 3
      >>> fit = dpshift.margin_search(dpshift.secret_key(), x, x[:, 0] > 0, epsilon=1.0)
      >>> predicted = x @ fit.weights > 0
      >>> predicted.shape
      (200,)
    """
    return margin_search_at_mu(
        key,
        x,
        y,
        mu=search_mu(epsilon, delta, conversion),
        failure_probability=failure_probability,
        max_steps=max_steps,
    )


def margin_search_at_mu(
    key: jax.Array,
    x: Any,
    y: ArrayLike,
    *,
    mu: float,
    row_weights: ArrayLike | None = None,
    failure_probability: float = 0.05,
    max_steps: int = 1000,
    count: int | None = None,
) -> MarginFit:
    """Runs `margin_search` on a budget in Gaussian DP, where a unit may have several rows.

    Args:
      key, x, y, failure_probability, max_steps: as in `margin_search`.
      mu: the budget of the whole search.
      row_weights: (n,) factors on each row's gradient and error. The caller sees to it that each
        unit's add up to at most 1. Their sums are float64, and cannot be made under `jit`.
      count: the public number of units. It takes the place of the number of rows everywhere.
    """
    keys.check_key(key)
    with np.errstate(over="ignore"):  # a warning would tell of one huge row
        x, y = x if sparse.issparse(x) else jnp.asarray(x, jnp.float32), jnp.asarray(y)
    if x.ndim != 2 or y.shape != x.shape[:1] or 0 in x.shape:
        raise DpshiftError(f"x must be (n, features) and y (n,), not {x.shape} and {y.shape}")
    if not isinstance(y, jax.core.Tracer) and not np.isin(y, (-1, 0, 1)).all():
        raise DpshiftError("y must be -1/+1, 0/1 or booleans; pass `y == positive_class`")
    # Removing a person's rows moves the others to new places in a sum, where float32 would round
    # them differently. So weighted rows, like sparse ones, are summed in float64 on the host.
    on_host = sparse.issparse(x) or row_weights is not None
    row_weights = _checked_weights(row_weights, len(y))
    n = len(y) if count is None else checks.integer("count", count, at_least=1)
    checks.integer("max_steps", max_steps, at_least=1)
    dims = search_dims(n, x.shape[1], failure_probability, is_sparse=sparse.issparse(x))
    # Every margin pays for one descent and one score; mu composes in squares.
    each = checks.number("mu", mu, above=0) / math.sqrt(2 * len(dims)) / summation.allowance(n)
    steps = {dim: descent.descent_steps(n, dim, each, max_steps) for dim in dims}
    search = _search if on_host else _compiled_search
    return search(key, x, y, row_weights, each, steps, dims, n, on_host)


def search_dims(
    n: int, features: int, failure_probability: float = 0.05, *, is_sparse: bool = False
) -> tuple[int, ...]:
    """Returns each grid margin's dimension, and refuses sparse rows too many to project."""
    checks.number("failure_probability", failure_probability, above=0, below=1)
    grid = margin_grid(n)
    dims = tuple(
        min(projection.projection_dim(margin, n, failure_probability / len(grid)), features)
        for margin in grid
    )
    widest = max((dim for dim in dims if dim < features), default=0)
    if is_sparse and n * widest > _MOST_PROJECTED_ENTRIES:
        raise DpshiftError(
            f'method="paper" would project the sparse rows to a dense {n:,} x {widest:,} '
            f'array ({n * widest / 2**28:,.1f} GiB); use method="default", or fewer features'
        )
    return dims


def _checked_weights(row_weights: ArrayLike | None, rows: int) -> jax.Array:
    weights = jnp.asarray(np.ones(rows) if row_weights is None else row_weights, jnp.float32)
    is_known = not isinstance(weights, jax.core.Tracer)
    if weights.shape != (rows,) or (is_known and not ((weights >= 0) & (weights <= 1)).all()):
        raise DpshiftError(f"row_weights must be {rows} numbers from 0 to 1, one for each row")
    return weights


def _signed_rows(x: Any, y: jax.Array) -> tuple[Any, Any]:
    """Returns the clipped rows times their labels, and which of them are not blank."""
    if not sparse.issparse(x):
        z = clip_rows(x) * jnp.where(y > 0, 1, -1)[:, None]
        return z, z.any(axis=1)
    z = clip_sparse_rows(x)
    lengths = np.diff(z.indptr)
    z.data[np.repeat(np.asarray(y) <= 0, lengths)] *= -1
    return z, lengths > 0


def _projected_rows(key: jax.Array, z: Any, dim: int) -> Any:
    if dim == z.shape[1]:
        return z
    project = projection.project_sparse if sparse.issparse(z) else projection.jl_project
    return clip_rows(project(key, z, dim))


def _search(
    key: jax.Array,
    x: Any,
    y: jax.Array,
    row_weights: jax.Array,
    mu: descent.Scalar,
    steps: dict[int, Any],
    dims: tuple[int, ...],
    n: int,
    on_host: bool,
) -> MarginFit:
    """Runs the search. `mu` is the budget of each descent and of each error count."""
    z, is_present = _signed_rows(x, y)
    # A blank row counts for nothing, so that blanking a unit moves each count by at most 1.
    row_weights = row_weights * is_present
    grid = margin_grid(n).astype(np.float32)
    matrix_key, training_key, selection_key = jax.random.split(key, 3)
    # The seeds are published, so they are drawn from a key that makes no noise.
    seeds = jax.random.bits(matrix_key, (len(dims), 2), jnp.uint32)
    candidates, errors, firsts = [], [], []
    # Margins too small to need a projection share the same rows, and are trained side by side.
    for dim, group in itertools.groupby(range(len(dims)), dims.__getitem__):
        members = list(group)
        rows = _projected_rows(projection.key_of(seeds[members[0]]), z, dim)
        rows = np.asarray(rows, np.float64) if on_host and not sparse.issparse(rows) else rows
        noise_key, hinges = jax.random.fold_in(training_key, members[0]), grid[members] / 3
        w = descent.hinge_descent(noise_key, rows, row_weights, hinges, mu, steps[dim], float(n))
        scores = rows @ np.asarray(w).T if on_host else rows @ w.T
        wrong = jnp.where(scores <= 0, row_weights[:, None], 0)
        errors.append(summation.Total(wrong).over_blocks().rounded())
        candidates.append(jnp.pad(w, ((0, 0), (0, z.shape[1] - dim))))
        firsts += members[:1] * len(members)
    best, noisy_errors = noisy_argmin(selection_key, jnp.concatenate(errors), mu)
    padded, chosen_dim = jnp.concatenate(candidates)[best], jnp.array(dims)[best]
    seed = seeds[jnp.array(firsts)[best]]
    weights = projection.back_project(projection.key_of(seed), padded, chosen_dim)
    return MarginFit(weights, jnp.asarray(grid)[best], chosen_dim, noisy_errors, seed, padded)


_compiled_search = jax.jit(_search, static_argnames=("dims", "n", "on_host"))
