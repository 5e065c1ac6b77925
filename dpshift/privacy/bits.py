"""JAX's own random bits, several times as fast on a CPU.

There JAX runs Threefry's rounds as a loop, which passes over memory five times. Written out, they
fuse into one pass. Any other device or kind of key goes to `jax.random`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import hardware

_THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _is_ours(key: jax.Array) -> bool:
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


def words(key: jax.Array, rows: int, size: int, span: range | None = None) -> list[jax.Array]:
    """The rows of `jax.random.bits(key, (rows, size), uint32)`, or one `span` of each."""
    span = range(size) if span is None else span
    if not _is_ours(key) or rows * size >= 2**32:
        return list(jax.random.bits(key, (rows, size), jnp.uint32)[:, span.start : span.stop])
    counters = jax.lax.iota(jnp.uint32, len(span))
    starts = (np.uint32(row * size + span.start) for row in range(rows))
    return [jnp.bitwise_xor(*_threefry(key, counters + start)) for start in starts]
