"""Johnson-Lindenstrauss projection by a random sign matrix."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpshift import checks
from dpshift.checks import DpshiftError

# The matrix is made this many input features at a time, and never held whole.
_BLOCK = 512


def _signs(key: jax.Array, block: jax.Array | int, dim: int) -> jax.Array:
    signs = jax.random.rademacher(jax.random.fold_in(key, block), (_BLOCK, dim), jnp.float32)
    return signs / math.sqrt(dim)


def jl_project(key: jax.Array, x: ArrayLike, dim: int) -> jax.Array:
    """Projects the last axis to `dim` entries, by a matrix of +-1/sqrt(dim) that `key` fixes.

    A squared norm changes by more than a factor 1 +- e with probability at most
    2 exp(-dim (e^2/4 - e^3/6)). Where `dim` is no smaller than the last axis, `x` comes back as is.
    """
    dim, x = checks.integer("dim", dim, at_least=1), jnp.asarray(x)
    if x.ndim == 0:
        raise DpshiftError("x needs a last axis of features to project")
    if dim >= x.shape[-1]:
        return x
    whole, rest = divmod(x.shape[-1], _BLOCK)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        columns = jax.lax.dynamic_slice_in_dim(x, block * _BLOCK, _BLOCK, axis=-1)
        return total + columns @ _signs(key, block, dim)

    total = x[..., whole * _BLOCK :] @ _signs(key, whole, dim)[:rest]
    return jax.lax.fori_loop(0, whole, add_block, total) if whole else total


def back_project(key: jax.Array, weights: jax.Array, features: int) -> jax.Array:
    """The vector v with `x @ v == jl_project(key, x, len(weights)) @ weights`."""
    dim = len(weights)
    if dim >= features:
        return weights
    blocks = jnp.arange(math.ceil(features / _BLOCK))
    return jax.lax.map(lambda b: _signs(key, b, dim) @ weights, blocks).reshape(-1)[:features]


def projection_dim(margin: float, num_examples: int, failure_probability: float) -> int:
    """The dimension at which a margin keeps a third of its size, bar the stated probability.

    Distortion e = margin / 2 leaves (margin - e) / (1 + e) >= margin / 3. The union bound runs
    over the separator w, each row x and each w +- x, which (n + 1)(n + 2) / 2 covers from n = 3.
    """
    e, n = margin / 2, max(num_examples, 3)
    return math.ceil(math.log((n + 1) * (n + 2) / failure_probability) / (e**2 / 4 - e**3 / 6))
