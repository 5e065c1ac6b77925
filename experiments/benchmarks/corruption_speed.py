"""Times `dpshift.corrupt` against the same definitions applied one image at a time.

Takes about a minute. Run it on one core, as in `taskset -c 0`, since the baseline uses only one.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from absl import app, flags

import dpshift
import per_image_corruptions

_DATA_DIR = flags.DEFINE_string("data_dir", None, "the folder of CIFAR-10")
_BATCH = flags.DEFINE_integer("batch", 341, "images in a call; a study uses 341 of CIFAR-10's")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "timings of each side, taken in turns")
_BASELINE_IMAGES = 30
_SEVERITIES = range(1, 6)


def microseconds(corrupt: Callable[[np.ndarray, int], object], images: np.ndarray) -> float:
    """For one image, over the five severities."""
    start = time.perf_counter()
    for severity in _SEVERITIES:
        corrupt(images, severity)
    return (time.perf_counter() - start) * 1e6 / len(_SEVERITIES) / len(images)


def race(name: str, images: np.ndarray) -> tuple[float, float, float]:
    """Seconds to compile, then dpshift's and the baseline's microseconds."""
    key, rng = jax.random.key(0), np.random.default_rng(0)

    def batched(images: np.ndarray, severity: int) -> object:
        return np.asarray(dpshift.corrupt(key, images, name, severity))

    def one_by_one(images: np.ndarray, severity: int) -> object:
        return [per_image_corruptions.corrupt(rng, image, name, severity) for image in images]

    start = time.perf_counter()
    batched(images, 1)
    compiling = time.perf_counter() - start
    rounds = [
        (microseconds(batched, images), microseconds(one_by_one, images[:_BASELINE_IMAGES]))
        for _ in range(_ROUNDS.value)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return compiling, ours, theirs


def main(_: Sequence[str]) -> None:
    images = dpshift.load_dataset("cifar10", _DATA_DIR.value).test.x[: _BATCH.value]
    times = {name: race(name, images) for name in per_image_corruptions.CORRUPTIONS}
    ratios = [theirs / ours for _, ours, theirs in times.values()]
    times[f"all {len(times)}"] = tuple(np.sum(list(times.values()), axis=0))
    print(f"{'':20}{'compile, s':>12}{'dpshift, us':>13}{'per image, us':>15}{'ratio':>8}")
    for name, (compiling, ours, theirs) in times.items():
        print(f"{name:20}{compiling:12.1f}{ours:13.0f}{theirs:15.0f}{theirs / ours:8.1f}")
    print(f"median ratio {statistics.median(ratios):.1f}")


if __name__ == "__main__":
    app.run(main)
