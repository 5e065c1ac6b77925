"""One model at one batch size: check that the contenders agree, tune their chunks, time them."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import meters
from dpshift import hardware
from jax_contenders import PLAIN, Dpshift, Peer
from workload import IS_CPU, ROWS, Contender, Workload, flat

OURS, OURS_PLAIN, OURS_BFLOAT16 = "dpshift", "dpshift, not private", "dpshift, bfloat16"
OURS_SEEDED = "dpshift, seeded"
PLAIN_BFLOAT16 = "JAX, bfloat16, not private"
# A max-pool or ReLU that rounding tips over changes a whole path of one example's gradient.
_TOLERANCE = 1e-2 if IS_CPU else 5e-2
_BFLOAT16_TOLERANCE = 0.5
_GRADIENT_BYTES = (2 if IS_CPU else 6) * 2**30  # of one chunk's per-example gradients
# A peer whose step takes over a second, and three times dpshift's, is timed once and not weighed.
_SLOW_SECONDS, _SLOW_RATIO = 1, 3


class Effort(NamedTuple):
    """`contenders` names those to run; empty for all. In a hurry they compile side by side."""

    rounds: int
    turn_seconds: float
    contenders: tuple[str, ...] = ()
    is_hurried: bool = False


class _Entrant(NamedTuple):
    name: str
    chunk_size: int | None
    contender: Contender
    first_seconds: float
    error: float


def _makers(w: Workload, batch: int) -> Iterator[tuple[str, int | None, Callable[[], Contender]]]:
    import opacus_contenders

    yield OURS, None, lambda: Dpshift(w, batch)
    yield OURS_SEEDED, None, lambda: Dpshift(w, batch, is_secret=False)
    yield OURS_PLAIN, None, lambda: Dpshift(w, batch, is_private=False, is_secret=False)
    whole = 8 * math.ceil((batch + 3 * math.sqrt(batch)) / 8)
    if not hardware.is_cpu():  # a CPU without matrix units only emulates it
        yield OURS_BFLOAT16, None, lambda: Dpshift(w, batch, dtype=jnp.bfloat16)
        yield PLAIN_BFLOAT16, whole, lambda: Peer(PLAIN, w, batch, whole, jnp.bfloat16)
    fits = 8 * max(_GRADIENT_BYTES // flat(w.params).nbytes // 8, 1)
    plain = [s for s in w.chunk_sizes if s <= whole] if IS_CPU else [whole]
    sizes = [s for s in plain if s <= fits] or [fits]
    if batch * flat(w.params).nbytes > 1.5 * _GRADIENT_BYTES:
        sizes = sizes[-1:]  # each further one would take minutes
    for name in (PLAIN, "vmap", "jax_privacy"):
        for size in plain if name == PLAIN else sizes:
            yield name, size, functools.partial(Peer, name, w, batch, size)
    for mode in opacus_contenders.MODES:
        # Opacus pads nothing and compiles nothing, so it can try a larger chunk too.
        own = [*sizes, whole] if mode == "ghost" or whole <= fits else sizes
        for size in dict.fromkeys([own[0], own[-1]]):
            make = functools.partial(opacus_contenders.Opacus, mode, w, batch, size)
            yield f"Opacus {mode}", size, make


def _entrants(w: Workload, batch: int, effort: Effort, failed: dict[str, str]) -> list[_Entrant]:
    """Those whose clipped gradient is dpshift's. It exits if one that is written in JAX differs."""
    rows, entrants = Dpshift(w, batch).first_rows(), []

    def first_step(name: str, make: Callable[[], Contender]) -> Any:
        try:
            contender = make()
            return contender, *meters.timed(functools.partial(contender.first_gradient, rows))
        except Exception as error:  # out of memory, or a layer that it lacks
            if name == OURS:
                raise
            failed[name] = " ".join(str(error).split())[:100]
            return None

    wanted = (OURS, *effort.contenders)
    makers = [m for m in _makers(w, batch) if m[0] in wanted or not effort.contenders]
    with ThreadPoolExecutor(len(makers) if effort.is_hurried else 1) as pool:
        firsts = pool.map(lambda maker: first_step(maker[0], maker[2]), makers)
        for (name, size, _), first in zip(makers, firsts, strict=True):
            if first is None:
                continue
            contender, seconds, gradient = first[0], first[1], flat(first[2])
            if name == OURS:
                ours = gradient
            is_private = name not in (PLAIN, PLAIN_BFLOAT16, OURS_PLAIN)
            error = float(np.linalg.norm(gradient - ours) / np.linalg.norm(ours)) * is_private
            if error < (_BFLOAT16_TOLERANCE if name == OURS_BFLOAT16 else _TOLERANCE):
                entrants.append(_Entrant(name, size, contender, seconds, error))
            elif name.startswith("Opacus"):
                failed[name] = f"its clipped gradient differs from dpshift's by {error:.2g}"
            else:
                raise SystemExit(f"{name} differs from dpshift by {error:.2g} on {w.name}")
    return entrants


def _peak_megabytes(w: Workload, contender: Contender, steps: int) -> float:
    """With the parameters and their momentum, and the sums that a JAX peer keeps between steps."""
    copies = 3 if isinstance(contender, Peer) else 2
    peak = meters.peak_bytes(lambda: [contender.steps(1) for _ in range(steps)])
    held = flat(w.variables).nbytes + (copies - 1) * flat(w.params).nbytes
    return (peak + held) / 1e6


def memory_by_batch(w: Workload) -> dict[int, float]:
    peaks = {}
    for batch in (1024, 8192, ROWS):
        (contender := Dpshift(w, batch)).steps(1)
        peaks[batch] = _peak_megabytes(w, contender, 1)
    return peaks


def measure(w: Workload, batch: int, effort: Effort) -> list[dict[str, Any]]:
    """A row for each contender, at its best chunk size. The first is dpshift."""
    jax.clear_caches()  # so that every first step compiles
    failed: dict[str, str] = {}
    entrants = _entrants(w, batch, effort, failed)
    tries = 3 if max(entrant.first_seconds for entrant in entrants) < 5 else 1
    trial = meters.seconds_a_row([e.contender.steps for e in entrants], tries, 0.1)
    fastest = sorted(range(len(entrants)), key=trial.__getitem__, reverse=True)
    best = {entrants[number].name: number for number in fastest}
    # One turn is too few to choose the baseline's chunk by.
    plain = [number for number, entrant in enumerate(entrants) if entrant.name == PLAIN]
    times = {number: trial[number] for number in sorted({*best.values(), *plain})}
    slow = max(_SLOW_SECONDS / batch, _SLOW_RATIO * times[0])
    quick = [number for number, a_row in times.items() if a_row < slow or number in plain]
    steps = [entrants[number].contender.steps for number in quick]
    times |= zip(
        quick, meters.seconds_a_row(steps, effort.rounds, effort.turn_seconds), strict=True
    )
    for number in sorted(plain, key=times.__getitem__)[1:]:
        del times[number]
    rows = []
    for number, a_row in times.items():
        name, chunk_size, contender, first_seconds, error = entrants[number]
        seconds = a_row * batch
        weighed = (
            _peak_megabytes(w, contender, math.ceil(0.2 / seconds)) if number in quick else None
        )
        rows.append(
            {
                "contender": name,
                "chunk": chunk_size,
                "step_ms": 1e3 * seconds,
                "compile_s": None if effort.is_hurried else max(first_seconds - seconds, 0),
                "peak_mb": weighed,
                "error": error,
            }
        )
    return rows + [{"contender": n, "failed": why} for n, why in failed.items() if n not in best]
