"""Times the classifier's default method: against LinearSVC, on sparse rows, and as rows grow.

Takes about three minutes on 2 cores and 4 GB. Each case runs in a process of its own, so that the
peak memory, which counts the data, is that case's.
"""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from absl import app, flags
from scipy import sparse
from sklearn.svm import LinearSVC

import dpshift

_ROUNDS = flags.DEFINE_integer("rounds", 3, "timed fits of each kind, taken in turns")
_EPSILON = flags.DEFINE_float("epsilon", 1.0, "of the private fits")
_PROJECTED = flags.DEFINE_bool("projected", False, "try JL projections of wide rows instead")
_TEST_ROWS = 5000

Task = tuple[Any, np.ndarray]


def dense_task(seed: int, rows: int, features: int = 1000) -> Task:
    x = np.random.default_rng(seed).standard_normal((rows, features), np.float32)
    x /= np.sqrt(features)
    return x, labels(seed, x)


def sparse_task(seed: int, rows: int, features: int = 100_000, cells: int = 50) -> Task:
    """Like a text's words: column j is drawn with odds of about 1/j."""
    rng = np.random.default_rng(seed)
    columns = (features ** rng.random(rows * cells, np.float32)).astype(np.int32) - 1
    starts = np.arange(0, rows * cells + 1, cells, dtype=np.int32)
    x = sparse.csr_array((np.full(rows * cells, cells**-0.5), columns, starts), (rows, features))
    x.sum_duplicates()
    return x, labels(seed, x)


def labels(seed: int, x: Any) -> np.ndarray:
    scores = x @ np.random.default_rng(0).standard_normal(x.shape[1], np.float32)
    blur = 0.3 * np.random.default_rng([seed, 1]).standard_normal(len(scores))
    return (scores + blur > np.median(scores)).astype(int)


def race(
    make: Callable[[int, int], Task], rows: int, epsilon: float, rounds: int, svm: bool
) -> None:
    private = dpshift.AdaptiveMarginClassifier(epsilon=epsilon, delta=1e-7, classes=[0, 1])
    whole, tenth, test = make(1, rows), make(2, rows // 10), make(3, _TEST_ROWS)
    cases = {"dpshift, a tenth of the rows": (private, tenth), "dpshift": (private, whole)}
    cases |= {"LinearSVC, not private": (LinearSVC(), whole)} if svm else {}
    private.fit(*tenth)  # compiles the noise
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    accuracy = {}
    for _ in range(rounds):
        for name, (model, task) in cases.items():
            start = time.perf_counter()
            model.fit(*task)
            seconds[name].append(time.perf_counter() - start)
            accuracy[name] = model.score(*test)
    median = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{make.__name__}, {rows:,} x {whole[0].shape[1]:,}, epsilon {epsilon:g}")
    for name, taken in median.items():
        ratio = taken / median["dpshift"]
        print(
            f"  {name:30}{taken:6.1f} s  {ratio:5.2f} of dpshift's  accuracy {accuracy[name]:.3f}"
        )
    if not svm:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
        print(f"  peak memory of the process: {peak:.2f} GB, for {whole[0].nnz:,} non-zero cells")


def projections(epsilon: float, rounds: int) -> None:
    """Rows with a margin in 20 directions, among 2,048 that hold a little noise each."""
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((3000 + _TEST_ROWS, 20), np.float32)
    x = hidden @ rng.standard_normal((20, 2048), np.float32)
    x, y = x + 5 * rng.standard_normal(x.shape, np.float32), hidden[:, 0] > 0
    for dim in (2048, 512, 128):
        rows, start = np.asarray(dpshift.jl_project(jax.random.key(0), x, dim)), time.process_time()
        scores = [
            dpshift.AdaptiveMarginClassifier(epsilon=epsilon, classes=[0, 1], random_state=seed)
            .fit(rows[:3000], y[:3000])
            .score(rows[3000:], y[3000:])
            for seed in range(rounds)
        ]
        seconds = (time.process_time() - start) / rounds
        print(f"{dim:5} dimensions: accuracy {np.mean(scores):.3f}, {seconds:.1f} s a fit")


def main(_: Sequence[str]) -> None:
    if _PROJECTED.value:
        return projections(_EPSILON.value, _ROUNDS.value)
    for make, rows, svm in ((dense_task, 100_000, True), (sparse_task, 1_000_000, False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(race, make, rows, _EPSILON.value, _ROUNDS.value, svm).result()


if __name__ == "__main__":
    app.run(main)
