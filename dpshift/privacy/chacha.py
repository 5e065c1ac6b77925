"""ChaCha20 (RFC 8439) as a kind of JAX key, which splits, folds and passes through `jit`.

The last four input words of a block are a counter, a purpose, and for a training step its stream
and its number. The purpose keeps a key's bits, its splits, its folds and its steps independent.
A pickled secret key names functions of this module, so they cannot move.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.random import define_prng_impl

from dpshift import hardware
from dpshift.checks import DpshiftError

KEY_WORDS, BLOCK_WORDS = 8, 16
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_BITS, _SPLIT, _FOLD, _STEP = range(4)
_ZEROS = memoryview(bytes(2**16))
# Up to this many blocks, the state is faster as four rows than as sixteen separate words.
_FEW_BLOCKS = 64
# From this many blocks on, OpenSSL is worth a callback, which interrupts asynchronous dispatch.
_MANY_BLOCKS = 4096
_COLUMNS = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
_DIAGONALS = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]


def _quarter_round(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> list[jax.Array]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = (d ^ a) << first | (d ^ a) >> (32 - first)
        c = c + d
        b = (b ^ c) << second | (b ^ c) >> (32 - second)
    return [a, b, c, d]


def _double_round(_: Any, state: list[jax.Array]) -> list[jax.Array]:
    """Mixes columns, then diagonals. `state` is 16 words, or 4 rows that roll into columns."""
    if len(state) == 4:
        for turn in (-1, 1):
            state = [jnp.roll(row, n * turn, 0) for n, row in enumerate(_quarter_round(*state))]
        return state
    words = dict(enumerate(state))
    for half in (_COLUMNS, _DIAGONALS):
        for places in half:
            words.update(zip(places, _quarter_round(*map(words.__getitem__, places)), strict=True))
        words = jax.lax.optimization_barrier(words)  # or XLA computes them again for each reader
    return list(words.values())


@jax.jit
def blocks(key: jax.Array, inputs: jax.Array) -> jax.Array:
    """The block function: (n, 16) words from a key's 8 words and (4, n) of counter and nonce."""
    if inputs.shape[1] <= _FEW_BLOCKS:
        fixed = jnp.broadcast_to(jnp.append(_CONSTANTS, key)[:, None], (12, inputs.shape[1]))
        whole = jnp.vstack([fixed, inputs])
        return (whole + jnp.vstack(jax.lax.fori_loop(0, 10, _double_round, jnp.split(whole, 4)))).T
    start = [jnp.broadcast_to(word, inputs.shape[1:]) for word in (*_CONSTANTS, *key, *inputs)]
    mixed = jax.lax.fori_loop(0, 10, _double_round, start)
    return jnp.stack(list(map(jnp.add, start, mixed)), axis=-1)


def _numbered(key: jax.Array, counters: jax.Array, purpose: int) -> jax.Array:
    zeros = jnp.zeros_like(counters)
    return blocks(key, jnp.stack([counters, zeros + np.uint32(purpose), zeros, zeros]))


def of_step(key: jax.Array, stream: Any, step: Any) -> jax.Array:
    """Derives the words of four keys for one step, faster than two folds and a split would."""
    inputs = [jnp.arange(2), _STEP, stream, step]
    words = [jnp.broadcast_to(jnp.asarray(x).astype(jnp.uint32), 2) for x in inputs]
    return blocks(key, jnp.stack(words)).reshape(-1, KEY_WORDS)


def _fill(_: Any, out: Any, keys: Any, starts: Any) -> None:
    """Writes each key's stream into `out` with OpenSSL. Under `vmap`, all have leading axes."""
    keys, starts = np.asarray(keys).reshape(-1, KEY_WORDS), np.asarray(starts).ravel().tolist()
    for key, start, words in zip(keys, starts, np.asarray(out).reshape(len(keys), -1), strict=True):
        nonce = np.array([start, _BITS, 0, 0], "<u4").tobytes()
        cipher = Cipher(algorithms.ChaCha20(key.tobytes(), nonce), None).encryptor()
        raw = words.data.cast("B")
        for done in range(0, len(raw), len(_ZEROS)):
            part = raw[done : done + len(_ZEROS)]
            cipher.update_into(_ZEROS[: len(part)], part)


def stream(key: jax.Array, first_block: Any, count: int) -> jax.Array:
    """Returns `count` words of a key's stream, starting at block number `first_block`.

    On a CPU, long streams come from OpenSSL, which is five times as fast as XLA.
    """
    first, size = jnp.uint32(first_block), math.ceil(count / BLOCK_WORDS)
    if size >= _MANY_BLOCKS and hardware.is_cpu() and jax.default_backend() == "cpu":
        shape = jax.ShapeDtypeStruct((count,), jnp.uint32)
        return buffer_callback(_fill, shape, vmap_method="broadcast_all")(key, first)
    return _numbered(key, first + jax.lax.iota(jnp.uint32, size), _BITS).ravel()[:count]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    size = math.prod(shape)
    words = stream(key, 0, math.ceil(size * width / 32))
    grouped = words.reshape(-1, 2) if width == 64 else words
    return jax.lax.bitcast_convert_type(grouped, f"uint{width}").ravel()[:size].reshape(shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _keys(key: jax.Array, first: Any, purpose: int, shape: tuple[int, ...]) -> jax.Array:
    counters = jnp.uint32(first) + jax.lax.iota(jnp.uint32, math.prod(shape))
    return _numbered(key, counters, purpose)[:, :KEY_WORDS].reshape(*shape, KEY_WORDS)


# A pickled key names these four, so they are plain functions.
def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    return _bits(key, width, tuple(shape))


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _keys(key, 0, _SPLIT, tuple(shape))


def _fold_in(key: jax.Array, data: Any) -> jax.Array:
    return _keys(key, data, _FOLD, ())


def _from_seed(seed: jax.Array) -> jax.Array:
    raise DpshiftError("a secret key cannot be made from a seed; call dpshift.secret_key()")


KIND = define_prng_impl(
    key_shape=(KEY_WORDS,),
    seed=_from_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="chacha20",
    tag="chacha20",
)
