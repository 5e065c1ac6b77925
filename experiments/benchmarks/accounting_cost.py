"""The worst CPU time and the peak memory of accounting, from tiny noise to a million steps.

`explain` is all that `dpshift epsilon` computes for a noise multiplier: epsilon and both total
variations. `calibrate` finds the noise for a target first. It takes some minutes, and needs Linux.
"""

import functools
import itertools
import resource
import time
from collections.abc import Callable, Iterable, Sequence

from absl import app, flags

from dpshift.checks import DpshiftError
from dpshift.privacy import accounting, pld

_DELTA = flags.DEFINE_float("delta", 1e-5, "of every epsilon")
_SHOWN = flags.DEFINE_integer("shown", 3, "how many of the slowest cases to print")
# The PLD starts at sigma 0.04, and ends at an RDP epsilon of 600 and at a million steps.
_SIGMAS = (1e-4, 0.039, 0.04, 0.1, 0.3, 1, 3, 30, 1e3)
_RATES = (1e-12, 1e-6, 1e-3, 0.1, 0.5, 0.999, 1)
_STEPS = (1, 100, 10**4, 10**6)
_TARGETS = (1e-3, 0.1, 3, 100, 590)
_CALIBRATED_RATES, _CALIBRATED_STEPS = (1e-6, 0.01, 0.5), (1, 1000, 10**6)


def explain(sigma: float, rate: float, steps: int) -> str:
    epsilon, accountant = accounting.epsilon_bound(sigma, rate, steps, _DELTA.value)
    for relation in pld.RELATIONS:
        accounting.total_variation(
            noise_multiplier=sigma, sampling_rate=rate, steps=steps, relation=relation
        )
    return f"sigma {sigma:.6g}, epsilon {epsilon:.6g} by {accountant}"


def calibrate(target: float, rate: float, steps: int) -> str:
    try:
        sigma = accounting.calibrate_noise(
            epsilon=target, delta=_DELTA.value, sampling_rate=rate, steps=steps
        )
    except DpshiftError:
        return "refused"
    return explain(sigma, rate, steps)


def cpu_seconds(work: Callable[[], str]) -> tuple[float, str]:
    """With nothing remembered from earlier cases."""
    for remembering in (accounting._least_bound, accounting._quick_bound, pld.composed):
        remembering.cache_clear()
    start = time.process_time()
    answer = work()
    return time.process_time() - start, answer


def sweep(work: Callable[..., str], cases: Iterable[tuple[float, float, int]]) -> None:
    costs = [(*cpu_seconds(functools.partial(work, *case)), case) for case in cases]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{work.__name__}: {len(costs)} cases, peak memory so far {peak / 1e6:.0f} MB")
    for seconds, answer, (first, rate, steps) in sorted(costs, reverse=True)[: _SHOWN.value]:
        print(f"  {seconds:4.1f} s  {first:g}, rate {rate:g}, {steps:,} steps: {answer}")


def main(_: Sequence[str]) -> None:
    sweep(explain, itertools.product(_SIGMAS, _RATES, _STEPS))
    sweep(calibrate, itertools.product(_TARGETS, _CALIBRATED_RATES, _CALIBRATED_STEPS))


if __name__ == "__main__":
    app.run(main)
