"""What is checked of the rows and the loss before the first step. No row may stop a run later."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.training import batches
from dpshift.training.objective import Frozen

_MADE_UP_ROWS = 8
_CHANCE = 1e-4  # that rows which were truly held out are taken for training rows


def as_arrays(name: str, pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """Checks that inputs and labels are finite numbers, and puts them where a run reads them."""
    if not lazy.count(pair):
        raise DpshiftError(f"{name} has no rows")
    for part, rows in zip(("inputs", "labels"), pair, strict=True):
        indexed.check_rows(f"the {part} of {name}", rows)
    return jax.tree.map(batches.placed_for_a_run, pair)


def _made_up(like: Any, row: int) -> np.ndarray:
    """Values that depend on no private row: not negative, and valid as labels or tokens."""
    wave = np.abs(np.sin(np.arange(1 + row, 1 + row + like.size) ** 1.5)).reshape(like.shape)
    if jnp.issubdtype(like.dtype, jnp.floating):
        return (wave if row % 2 else np.round(wave) if row else wave * 0 + 1).astype(like.dtype)
    most = 255 if like.dtype == np.uint8 and like.ndim else 1
    return np.round(wave * most).astype(like.dtype)


def check_loss(
    loss: Callable[..., jax.Array], frozen: Frozen, variables: dict[str, Any], data: Any
) -> None:
    """Refuses a loss that has no finite gradient on any of several made-up rows."""

    @jax.jit
    def is_finite(variables: dict[str, Any], example: Any) -> jax.Array:
        def of(trainable: Any) -> jax.Array:
            params = frozen.merged(trainable, variables["params"])
            return loss(variables | {"params": params}, example, jax.random.key(0))

        value, grads = jax.value_and_grad(of)(frozen.trainable(variables["params"]))
        return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((value, grads))]).all()

    shapes = batches.example(data)
    rows = (jax.tree.map(lambda x, n=n: _made_up(x, n), shapes) for n in range(_MADE_UP_ROWS))
    if not any(is_finite(variables, example) for example in rows):
        raise DpshiftError(
            "the loss or its gradient is NaN or infinite on every made-up row that was tried, so "
            "training would give pure noise; look for a log, root or division at zero or below"
        )


def check_held_out(data: tuple[Any, Any], validation: tuple[Any, Any]) -> None:
    """Refuses validation rows that match training rows more often than those match one another."""
    known, tried = _digests(data), _digests(validation)
    for columns in (1, 2):  # the inputs, and then the labels with them
        own, others = (d[:, :columns].sum(axis=1) for d in (known, tried))
        values, counts = np.unique(own, return_counts=True)
        chance = (counts[counts > 1].sum() + 1) / (len(own) + 1)
        others = np.unique(others)
        matches = int(np.isin(others, values).sum())
        level = 0.1 if matches == len(others) else _CHANCE
        if stats.binom.sf(matches - 1, len(others), chance) < level:
            raise overlap_error()


def overlap_error() -> DpshiftError:
    """The error for validation rows that are training rows."""
    return DpshiftError(
        "validation holds rows of the training data, and early stopping would read them without "
        "noise; take them out of data, or drop patience"
    )


def _digests(pair: tuple[Any, Any]) -> np.ndarray:
    """For each row, a hash of its input and a hash of its label."""

    def flat(block: Any) -> np.ndarray:
        return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(block)], dtype=np.float32)

    def of(rows: Any, part: bytes) -> np.ndarray:
        digests = (
            hashlib.blake2b(row.tobytes(), digest_size=8, person=part).digest()
            for block in lazy.blocks(jax.tree.map(lazy.as_rows, rows))
            for row in flat(block)
        )
        return np.frombuffer(b"".join(digests), np.uint64)

    return np.stack([of(pair[0], b"x"), of(pair[1], b"y")], axis=1)
