"""Random keys, and random bits from them.

A *secret* key comes from the operating system and uses ChaCha20. Only a run under one has a privacy
guarantee. A *seeded* key is any other JAX key: its runs repeat, so their noise can be removed.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from dpshift import checks, forks, hardware
from dpshift.checks import DpshiftError
from dpshift.privacy import chacha

_THREEFRY = "threefry2x32"
_SECRET = jax.random.key_dtype(chacha.KIND)
_NONCE = jax.ShapeDtypeStruct((4,), jnp.uint32)
# The constants of Threefry.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def secret_key() -> jax.Array:
    """Makes a cryptographic JAX key, from 256 bits of the operating system's randomness.

    A run has a privacy guarantee only under such a key, or under one split or folded from it. Its
    generator is ChaCha20, and it cannot be made from a seed.

    Returns:
      A key that can be split, folded and passed through `jax.jit` like any other.

    Raises:
      DpshiftError: in a process that was forked after JAX had started.

    Examples:
      >>> import dpshift, jax
      >>> first, second = jax.random.split(dpshift.secret_key())
      >>> jax.random.bits(first, (3,)).shape
      (3,)
    """
    forks.check_not_forked()
    return _secret(jnp.asarray(_from_system(chacha.KEY_WORDS)))


def is_key(x: object) -> bool:
    """Whether `x` is an array of typed JAX keys."""
    return jax.dtypes.issubdtype(getattr(x, "dtype", np.float32), jax.dtypes.prng_key)


def is_secret(key: jax.Array) -> bool:
    """Whether `key` comes from `secret_key`, directly or by splitting and folding."""
    return key.dtype == _SECRET


def check_key(key: object) -> None:
    """Raises `DpshiftError` if `key` is a seed and no JAX key, or if this process is a fork."""
    forks.check_not_forked()
    if not hasattr(key, "dtype") or jnp.issubdtype(key.dtype, jnp.signedinteger):
        raise DpshiftError(f"key must be a JAX key such as dpshift.secret_key(), not {key!r}")


def key_from(seed: int | np.random.RandomState | np.random.Generator | None) -> jax.Array:
    """Returns a secret key for None, and otherwise a seeded key that follows from `seed`."""
    forks.check_not_forked()
    if seed is None:
        return secret_key()
    if not isinstance(seed, np.random.RandomState | np.random.Generator):
        seed = np.random.default_rng(checks.integer("the seed", seed, at_least=0))
    return jax.random.wrap_key_data(jnp.frombuffer(seed.bytes(8), jnp.uint32), impl=_THREEFRY)


def _from_system(words: int) -> np.ndarray:
    return np.frombuffer(os.urandom(4 * words), np.uint32)


def _secret(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=chacha.KIND)


def fresh(key: jax.Array) -> jax.Array:
    """Mixes new bits from the operating system into a secret key. A seeded key is unchanged."""
    if not is_secret(key):
        return key
    return _secret(jax.random.key_data(key) ^ _from_system(chacha.KEY_WORDS))


def ordinary(key: jax.Array) -> jax.Array:
    """Derives a key of JAX's usual kind, for what need not be secret: initial values and dropout.

    It reveals nothing about the secret key that it comes from, and every function of `jax.random`
    takes it. A seeded key is returned unchanged.
    """
    if not is_secret(key):
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_THREEFRY)


def of_step(key: jax.Array, stream: Any, step: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns one step's keys: for its batch, for its loss (an `ordinary` key) and for its noise.

    `stream` is a number that keeps apart runs which share `key`, and `step` is the step's number.
    """
    if not is_secret(key):
        key = jax.random.fold_in(jax.random.fold_in(key, stream), step)
        batch, loss, noise = jax.random.split(key, 3)
        return batch, loss, noise
    batch, loss, noise, _ = chacha.of_step(jax.random.key_data(key), stream, step)
    return _secret(batch), jax.random.wrap_key_data(loss[:2], impl=_THREEFRY), _secret(noise)


def of_counts(key: jax.Array, stream: Any) -> jax.Array:
    """Returns the key of a run's noisy counts: the noise key of a step that no plan reaches."""
    return of_step(key, stream, np.uint32(2**32 - 1))[2]


def is_tracing() -> bool:
    """Whether the caller is being traced for compilation, as under `jax.jit`."""
    return isinstance(jax.lax.add(0, 0), jax.core.Tracer)


def new_nonce() -> Any:
    """Draws 128 bits from the operating system. Compiled code draws anew each time it runs."""
    if is_tracing():
        return io_callback(lambda: _from_system(_NONCE.size), _NONCE)
    return _from_system(_NONCE.size)


@jax.jit
def with_nonce(key: jax.Array, nonce: jax.Array) -> jax.Array:
    """Derives a secret key that is independent of that for any other nonce. Nonces may be known."""
    return _secret(chacha.blocks(jax.random.key_data(key), nonce[:, None])[0, : chacha.KEY_WORDS])


def one_for_each(nonce: jax.Array, *trees: Any) -> jax.Array:
    """Returns `nonce`, or under a `vmap` over any array of `trees` a different one for each run."""
    traced = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.core.Tracer) and not is_key(x)]
    # Empty, so that a nonce cannot depend on the data.
    empty = [jax.lax.stop_gradient(x).ravel()[:0].astype(jnp.uint32) for x in traced]
    return _numbered(nonce, empty) if traced else nonce


@jax.custom_batching.custom_vmap
def _numbered(nonce: jax.Array, mapped: list[jax.Array]) -> jax.Array:
    return nonce


@_numbered.def_vmap
def _number_the_runs(size: int, _: Any, nonce: jax.Array, mapped: list[jax.Array]) -> Any:
    def numbered(nonce: jax.Array, number: jax.Array) -> jax.Array:
        return chacha.blocks(jnp.full(chacha.KEY_WORDS, number), nonce[:, None])[0, : _NONCE.size]

    # An outer `vmap` has its turn first.
    nonces = jnp.broadcast_to(_numbered(nonce, mapped), (size, *nonce.shape[-1:]))
    return jax.vmap(numbered)(nonces, jnp.arange(size, dtype=jnp.uint32)), True


def random_words(
    key: jax.Array, rows: int, size: int, span: range | None = None
) -> list[jax.Array]:
    """Returns the rows of `jax.random.bits(key, (rows, size), uint32)`, or one `span` of each.

    On a CPU this is several times as fast. There JAX runs Threefry's rounds as a loop, which passes
    over memory five times, and unrolled they fuse into one pass. Any other device or kind of key
    goes to `jax.random`.
    """
    span = range(size) if span is None else span
    if not _can_unroll(key) or rows * size >= 2**32:
        return list(jax.random.bits(key, (rows, size), jnp.uint32)[:, span.start : span.stop])
    counters = jax.lax.iota(jnp.uint32, len(span))
    starts = (np.uint32(row * size + span.start) for row in range(rows))
    return [jnp.bitwise_xor(*_threefry(key, counters + start)) for start in starts]


def _can_unroll(key: jax.Array) -> bool:
    return (
        hardware.is_cpu()
        and jax.threefry_partitionable.value
        and jax.random.key_impl(key) == _THREEFRY
    )


@jax.jit
def _threefry(key: jax.Array, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The 20 rounds of Salmon et al. (2011), on counters whose high word is zero."""
    first, second = jax.random.key_data(key)
    schedule = (first, second, first ^ second ^ _PARITY)
    x, y = first, counters + second
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = ((y << turn) | (y >> (32 - turn))) ^ x
        x, y = x + schedule[block % 3], y + schedule[(block + 1) % 3] + np.uint32(block)
    return x, y
