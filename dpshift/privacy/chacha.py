"""ChaCha20 (RFC 8439) as a kind of JAX key, which splits, folds and passes through `jit`.

A block's last four input words are a counter, a purpose and two zeros. The purpose keeps a key's
bits, its splits and its folds apart.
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

KEY_WORDS, _BLOCK_WORDS = 8, 16
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_BITS, _SPLIT, _FOLD = range(3)
_ZEROS = memoryview(bytes(2**16))
_FEW_BLOCKS = 8  # XLA makes these in less time than it takes to call OpenSSL

_State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _quarter_rounds(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> _State:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = (d ^ a) << first | (d ^ a) >> (32 - first)
        c = c + d
        b = (b ^ c) << second | (b ^ c) >> (32 - second)
    return a, b, c, d


def _double_round(_: Any, state: _State) -> _State:
    """Rolling the rows of the 4 x 4 state turns its diagonals into columns, and back."""
    for direction in (-1, 1):
        a, b, c, d = _quarter_rounds(*state)
        state = a, jnp.roll(b, direction, 0), jnp.roll(c, 2, 0), jnp.roll(d, -direction, 0)
    return state


@jax.jit
def blocks(key: jax.Array, inputs: jax.Array) -> jax.Array:
    """The (n, 16) blocks of a key's 8 words, for (4, n) words of counter and nonce."""
    fixed = (_CONSTANTS, key[:4], key[4:])
    start: Any = (*(jnp.broadcast_to(row[:, None], inputs.shape) for row in fixed), inputs)
    # Under `shard_map` a loop's values must vary over the same devices from the start.
    start = tuple(row | (key[0] & inputs & 0) for row in start)
    mixed = jax.lax.fori_loop(0, 10, _double_round, start)
    return jnp.concatenate([a + b for a, b in zip(mixed, start, strict=True)]).T


def _numbered(key: jax.Array, counters: jax.Array, purpose: int) -> jax.Array:
    zeros = jnp.zeros_like(counters)
    return blocks(key, jnp.stack([counters, zeros + np.uint32(purpose), zeros, zeros]))


def _fill(first_block: int, _: Any, out: Any, keys: Any) -> None:
    """Under `vmap`, both arrays have leading axes."""
    keys = np.asarray(keys).reshape(-1, KEY_WORDS)
    nonce = np.array([first_block, _BITS, 0, 0], "<u4").tobytes()
    for key, words in zip(keys, np.asarray(out).reshape(len(keys), -1), strict=True):
        cipher = Cipher(algorithms.ChaCha20(key.tobytes(), nonce), None).encryptor()
        raw = words.data.cast("B")
        for start in range(0, len(raw), len(_ZEROS)):
            part = raw[start : start + len(_ZEROS)]
            cipher.update_into(_ZEROS[: len(part)], part)


def stream(key: jax.Array, start: int, count: int) -> jax.Array:
    """`count` words of a key's stream. On a CPU OpenSSL makes them, ten times as fast as XLA."""
    first, skipped = divmod(start, _BLOCK_WORDS)
    size = math.ceil((skipped + count) / _BLOCK_WORDS)
    if size > _FEW_BLOCKS and hardware.is_cpu() and jax.default_backend() == "cpu":
        shape = jax.ShapeDtypeStruct((skipped + count,), jnp.uint32)
        words = buffer_callback(functools.partial(_fill, first), shape, vmap_method="broadcast_all")
        return words(key)[skipped:]
    counters = np.uint32(first) + jax.lax.iota(jnp.uint32, size)
    return _numbered(key, counters, _BITS).ravel()[skipped : skipped + count]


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
