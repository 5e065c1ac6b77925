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
    """A random projection from `features` to `dim` dimensions; the identity where they are equal.

    It depends on no data. `MarginFit.projection` gives the one that a search chose.

    Attributes:
      seed: two uint32 words that fix the matrix. They are not the secret key, and are safe to
        publish.
      dim: the dimension after the projection.
      features: the dimension before it.

    Example:
      >>> import numpy as np
      >>> from dpshift.margin.projection import Projection
      >>> projection, x = Projection(np.array([1, 2]), dim=4, features=10), np.ones((3, 10))
      >>> np.allclose(projection.apply(x), x @ projection.matrix())
      True
    """

    seed: np.ndarray
    dim: int
    features: int

    def apply(self, x: Any) -> Any:
        """Projects rows.

        Args:
          x: (rows, features), dense or SciPy sparse.

        Returns:
          A (rows, dim) NumPy array. Sparse rows stay sparse if the projection is the identity.
        """
        if np.shape(x)[-1:] != (self.features,):
            raise DpshiftError(f"x must have {self.features} features, not shape {np.shape(x)}")
        if sparse.issparse(x):
            return project_sparse(key_of(self.seed), sparse.csr_array(x), self.dim)
        return np.asarray(jl_project(key_of(self.seed), x, self.dim))

    def matrix(self) -> np.ndarray:
        """Returns the whole (features, dim) matrix as a NumPy array, which may be very large."""
        identity = sparse.eye_array(self.features, dtype=np.float32, format="csr")
        return self.apply(identity) if self.dim < self.features else identity.toarray()


def jl_project(key: jax.Array, x: ArrayLike, dim: int) -> jax.Array:
    """Applies a Johnson-Lindenstrauss projection to the last axis of `x`.

    The matrix has independent entries of +-1/sqrt(dim), and is never held whole. A squared norm
    changes by more than a factor 1 +- e with probability at most 2 exp(-dim (e^2/4 - e^3/6)). The
    projection gives no privacy by itself.

    Args:
      key: fixes the matrix, so that one key projects all rows alike.
      x: (..., features) dense numbers.
      dim: the dimension to project to. It is static under `jit`.

    Returns:
      (..., dim), or `x` itself where `dim` is at least the number of features.

    Example:
      >>> import jax
      >>> import numpy as np
      >>> import dpshift
      >>> dpshift.jl_project(jax.random.key(0), np.ones((3, 100)), 8).shape
      (3, 8)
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
    """Maps weights from the projected space back to the input space.

    Returns the vector v with `x @ v == jl_project(key, x, dim) @ padded[:dim]`. `padded` has one
    entry for each feature, and is zero from `dim` on, so that `dim` may be traced.
    """
    features = len(padded)
    by_strip = jnp.pad(padded, (0, -features % _WORD)).reshape(-1, _WORD)

    def add_strip(strip: jax.Array, total: jax.Array) -> jax.Array:
        return total + by_strip[strip] @ _signs(key, strip, features)

    strips = jnp.where(dim < features, (dim + _WORD - 1) // _WORD, 0)
    total = jax.lax.fori_loop(0, strips, add_strip, jnp.zeros_like(padded))
    return jnp.where(dim < features, total / jnp.sqrt(dim), padded)


def projection_dim(margin: float, num_examples: int, failure_probability: float) -> int:
    """Returns the dimension that keeps a third of a margin, except with `failure_probability`.

    Distortion e = margin / 2 leaves (margin - e) / (1 + e) >= margin / 3. The union bound runs
    over the separator w, each row x and each w +- x, which (n + 1)(n + 2) / 2 covers from n = 3.
    """
    e, n = margin / 2, max(num_examples, 3)
    return math.ceil(math.log((n + 1) * (n + 2) / failure_probability) / (e**2 / 4 - e**3 / 6))


def key_of(seed: ArrayLike) -> jax.Array:
    """Returns the JAX key that a projection's two-word seed stands for."""
    return jax.random.wrap_key_data(jnp.asarray(seed, jnp.uint32), impl="threefry2x32")


@functools.partial(jax.jit, static_argnums=2)
def _words(key: jax.Array, strip: jax.Array | int, features: int) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, strip), (features,), jnp.uint32)


def _signs(key: jax.Array, strip: jax.Array | int, features: int) -> jax.Array:
    """Returns one strip of the matrix, as (32, features) entries of +-1."""
    bits = _words(key, strip, features) >> jnp.arange(_WORD, dtype=jnp.uint32)[:, None] & 1
    return bits.astype(jnp.float32) * 2 - 1
