"""What docs/privacy.md gives as measured: the rounding of a sum, and of the noise.

    python experiments/benchmarks/rounding.py

It exits with an error if a unit moves a sum by more than the noise pays for.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import dpshift
from dpshift.privacy import noise
from dpshift.privacy.clipping import summation

_WIDTH, _TRIALS = 8, 12
_KEEP = optax.GradientTransformation(lambda w: w, lambda g, _, w=None: (jnp.zeros_like(g), g))


def _loss(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum((x @ w) * jnp.array([1.0, 0.3]))


def _summing(persons: int, ids: np.ndarray) -> Callable[[np.ndarray], Any]:
    plan = dpshift.Plan(
        num_examples=persons, batch_size=persons, steps=1, noise_multiplier=0, unit="person"
    )
    step = dpshift.PrivateStep(_loss, _KEEP, plan)
    key, start = jax.random.key(0), step.init(jnp.zeros((_WIDTH, 2)))
    return lambda x: np.float64(step(key, start, x, units=ids)[0].opt_state) * persons


def _hostile(rng: np.random.Generator, shape: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """The other persons' rows. All pull one way, so that the sum is as large as it can be."""
    row, places = 100 * rng.normal(size=_WIDTH), np.arange(shape[0])[:, None, None]
    yield "equal", np.broadcast_to(row, shape)
    yield "alike", row + 10 * rng.normal(size=shape)
    # A small gradient is lost after large ones in its block, and kept before them.
    small = 2.0 ** rng.uniform(-19, -15) / np.linalg.norm(row) / shape[1]
    for period in (2, 64, 256, summation.BLOCK_ROWS):
        sizes = np.where(places % period < period // 2, 1, small)
        yield "large and small in turn", np.broadcast_to(sizes * row, shape)


def _largest_moves(persons: int, rows: int, positions: int) -> dict[str, float]:
    """A person with several rows comes first in a batch, and so shifts all the others."""
    ids, rng = np.append(np.zeros(rows), np.arange(1, persons)), np.random.default_rng(0)
    with_them, blanked = _summing(persons, ids), _summing(persons, ids[rows - 1 :])
    moves: dict[str, float] = {}
    for _ in range(_TRIALS):
        for name, others in _hostile(rng, (persons - 1, positions, _WIDTH)):
            others = others.astype(np.float32)
            without = blanked(np.concatenate([0 * others[:1], others]))
            for sign in (1, -1):
                own = np.repeat(sign * others[:1], rows, axis=0)
                move = np.linalg.norm(with_them(np.concatenate([own, others])) - without)
                moves[name] = max(moves.get(name, 0), float(move))
    return moves


def _grid_errors(place: float) -> np.ndarray:
    """Of the probabilities of 16 points of the grid, over every 31-bit draw that can reach them."""
    scale, points = 2.0**11 - 1, np.round(place * 2**11) + np.arange(16)
    ends = stats.norm.sf((points[[-1, 0]] + [2, -2]) / scale) * 2**32
    high = 2 * np.arange(*ends.astype(int), dtype=np.uint32)
    low = np.random.default_rng(0).integers(2**16, size=len(high), dtype=np.uint32) << 16
    values = np.float64(jax.jit(noise.in_steps)(scale, high, low, 0 * low)).sum(axis=0) + 0.37
    found = [np.maximum(1 - abs(values - point), 0).sum() for point in points]
    return np.array(found) / (stats.norm.pdf(points - 0.37, scale=scale) * 2**32) - 1


def main() -> None:
    print("| Batch | Allowed | Largest excess | From |\n|---|---|---|---|")
    is_safe = True
    for persons in (256, 4096, 65_536):
        cases = [
            (move - 1, f"{name} rows of {positions} positions, a person of {rows:,}")
            for rows, positions in itertools.product((2, 129, 161, 11_000), (1, 16))
            for name, move in _largest_moves(persons, rows, positions).items()
        ]
        (excess, case), allowed = max(cases), summation.allowance(persons, has_persons=True) - 1
        print(f"| {persons:,} | {allowed:.2%} | {excess:.3%} | {case} |", flush=True)
        is_safe &= excess <= allowed
    errors = np.concatenate([_grid_errors(place) for place in (0.1, 0.5, 1, 2, 3, 4)])
    print(f"\nA point's probability is off by at most {abs(errors).max():.1e} of itself, ", end="")
    print(f"and by {np.sqrt(np.mean(errors**2)):.1e} in the root mean square.")
    if not is_safe:
        raise SystemExit("rounding exceeds its allowance on this device")


if __name__ == "__main__":
    main()
