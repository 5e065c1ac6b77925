"""Johnson-Lindenstrauss projection by a random sign matrix.

The matrix is never held whole. Each strip of 32 output dimensions takes one random word for each
input feature, so the matrix does not depend on how many strips are made at a time.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from dpshift import checks
from dpshift.checks import DpshiftError

_WORD = 32
_BLOCK_ENTRIES = 2**22
_SIGNS_OF_BYTE = ((np.arange(256)[:, None] >> np.arange(8) & 1) * 2 - 1).astype(np.float32)


class Projection(NamedTuple):
    """A map from `features` to `dim` dimensions; the identity where they are equal.

    Attributes:
      seed: two uint32 words. They are not the secret key, and are safe to publish.
    """

    seed: np.ndarray
    dim: int
    features: int

    def apply(self, x: Any) -> Any:
        """Projects dense or SciPy sparse rows."""
        if np.shape(x)[-1:] != (self.features,):
            raise DpshiftError(f"x must have {self.features} features, not shape {np.shape(x)}")
        if sparse.issparse(x):
            return project_sparse(key_of(self.seed), sparse.csr_array(x), self.dim)
        return np.asarray(jl_project(key_of(self.seed), x, self.dim))

    def matrix(self) -> np.ndarray:
        """The whole (features, dim) matrix, which may be very large."""
        identity = sparse.eye_array(self.features, dtype=np.float32, format="csr")
        return self.apply(identity) if self.dim < self.features else identity.toarray()


def key_of(seed: ArrayLike) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(seed, jnp.uint32), impl="threefry2x32")


@functools.partial(jax.jit, static_argnums=2)
def _words(key: jax.Array, strip: jax.Array | int, features: int) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, strip), (features,), jnp.uint32)


def _signs(key: jax.Array, strip: jax.Array | int, features: int) -> jax.Array:
    """(32, features)."""
    bits = _words(key, strip, features) >> jnp.arange(_WORD, dtype=jnp.uint32)[:, None] & 1
    return bits.astype(jnp.float32) * 2 - 1


def jl_project(key: jax.Array, x: ArrayLike, dim: int) -> jax.Array:
    """Projects the last axis to `dim` entries, by a matrix of +-1/sqrt(dim) that `key` fixes.

    A squared norm changes by more than a factor 1 +- e with probability at most
    2 exp(-dim (e^2/4 - e^3/6)). Where `dim` is no smaller than the last axis, `x` comes back as is.
    """
    dim, x = checks.integer("dim", dim, at_least=1), jnp.asarray(x)
    if x.ndim == 0:
        raise DpshiftError("x needs a last axis of features to project")
    return x if dim >= x.shape[-1] else _project_dense(key, x, dim)


@functools.partial(jax.jit, static_argnums=2)
def _project_dense(key: jax.Array, x: jax.Array, dim: int) -> jax.Array:
    features, needed = x.shape[-1], math.ceil(dim / _WORD)
    together = max(1, min(needed, 8, _BLOCK_ENTRIES // (_WORD * features)))

    def block(strips: jax.Array) -> jax.Array:
        signs = jax.vmap(lambda strip: _signs(key, strip, features))(strips)
        return x @ signs.reshape(-1, features).T

    strips = jnp.arange(math.ceil(needed / together) * together).reshape(-1, together)
    blocks = jnp.moveaxis(jax.lax.map(block, strips), 0, -2)
    return blocks.reshape(*x.shape[:-1], strips.size * _WORD)[..., :dim] / math.sqrt(dim)


def project_sparse(key: jax.Array, x: sparse.csr_array, dim: int) -> Any:
    """`jl_project` for SciPy rows. The result is a NumPy array, or `x` where nothing is reduced."""
    rows, features = x.shape
    if dim >= features:
        return x
    used, places = np.unique(x.indices, return_inverse=True)
    values = (x.data / math.sqrt(dim)).astype(np.float32)
    # By columns, the product reads each feature's signs once and in order.
    compact = sparse.csr_array((values, places, x.indptr), (rows, len(used))).tocsc()
    projected = np.empty((rows, dim), np.float32)
    for strip, start in enumerate(range(0, dim, _WORD)):
        words = np.asarray(_words(key, strip, features), "<u4")[used]
        signs = _SIGNS_OF_BYTE.take(words.view(np.uint8), axis=0).reshape(len(used), _WORD)
        projected[:, start : start + _WORD] = (compact @ signs)[:, : dim - start]
    return projected


@jax.jit
def back_project(key: jax.Array, padded: jax.Array, dim: jax.Array | int) -> jax.Array:
    """The vector v with `x @ v == jl_project(key, x, dim) @ padded[:dim]`.

    `padded` has one entry for each feature, zero from `dim` on, so that `dim` may be traced.
    """
    features = len(padded)
    by_strip = jnp.pad(padded, (0, -features % _WORD)).reshape(-1, _WORD)

    def add_strip(strip: jax.Array, total: jax.Array) -> jax.Array:
        return total + by_strip[strip] @ _signs(key, strip, features)

    strips = jnp.where(dim < features, (dim + _WORD - 1) // _WORD, 0)
    total = jax.lax.fori_loop(0, strips, add_strip, jnp.zeros_like(padded))
    return jnp.where(dim < features, total / jnp.sqrt(dim), padded)


def projection_dim(margin: float, num_examples: int, failure_probability: float) -> int:
    """The dimension at which a margin keeps a third of its size, bar the stated probability.

    Distortion e = margin / 2 leaves (margin - e) / (1 + e) >= margin / 3. The union bound runs
    over the separator w, each row x and each w +- x, which (n + 1)(n + 2) / 2 covers from n = 3.
    """
    e, n = margin / 2, max(num_examples, 3)
    return math.ceil(math.log((n + 1) * (n + 2) / failure_probability) / (e**2 / 4 - e**3 / 6))
