"""Times one training step of the CIFAR-10 CNN: dpshift beside plain JAX and its private peers.

    pip install ".[benchmarks]"
    python experiments/benchmarks/cnn_step.py [--batch_size 128] [--chunk_sizes 8,32,128]

Every contender has the same model, weights, batch, float32 precision and Nesterov update, and is
tried at each chunk size. Before any timing, their noiseless updates must agree. The fastest
private peers then meet dpshift again over more rounds, since a shared machine's speed drifts.
"""

import importlib.metadata
import os
import time

import jax
import numpy as np
from absl import app, flags

import jax_contenders
import opacus_contenders
from workload import Contender, Workload

_BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "examples in a step", lower_bound=1)
_CHUNKS = flags.DEFINE_list("chunk_sizes", ["8", "32", "128"], "each must divide the batch size")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "timed steps of each contender", lower_bound=1)
_FINAL_ROUNDS = flags.DEFINE_integer("final_rounds", 21, "of the fastest ones", lower_bound=1)


def check_agreement(contenders: list[Contender]) -> float:
    """The largest relative difference between the private contenders' first updates."""
    first_steps = [(c, c.step(0.0)) for c in contenders]  # compiles every contender, too
    updates = {c.label: u for c, u in first_steps if c.is_private and c.has_fixed_batch}
    reference = next(iter(updates.values()))
    errors = {
        k: np.linalg.norm(u - reference) / np.linalg.norm(reference) for k, u in updates.items()
    }
    tolerance = 1e-3 if jax.default_backend() == "cpu" else 3e-2  # TF32
    if wrong := [label for label, error in errors.items() if not error < tolerance]:
        raise SystemExit(f"{wrong[0]} differs from dpshift by {errors[wrong[0]]:.2g}")
    return float(max(errors.values()))


def median_milliseconds(contenders: list[Contender], rounds: int) -> list[float]:
    """Contenders take turns, so that a slow spell of the machine hits them all."""
    seconds = np.zeros((rounds, len(contenders)))
    for turn, number in np.ndindex(seconds.shape):
        start = time.perf_counter()
        contenders[number].step(1.0)
        seconds[turn, number] = time.perf_counter() - start
    return (1e3 * np.median(seconds, axis=0)).tolist()


def report(contenders: list[Contender], rounds: int) -> dict[Contender, float]:
    timings = dict(zip(contenders, median_milliseconds(contenders, rounds), strict=True))
    print(f"| Median of {rounds} | Chunk | ms per step | Time over dpshift's |\n|---|---|---|---|")
    for c, ms in timings.items():
        ratio = ms / timings[contenders[0]]
        print(f"| {c.name} | {c.chunk_size or 'default'} | {ms:.1f} | {ratio:.2f} |")
    print(flush=True)
    return timings


def main(argv: list[str]) -> None:
    batch_size, chunks = _BATCH_SIZE.value, [int(size) for size in _CHUNKS.value]
    if any(size < 1 or batch_size % size for size in chunks):
        raise SystemExit(f"every chunk size must divide the batch size, {batch_size}")
    workload = Workload.create(batch_size)
    contenders = [
        *jax_contenders.build(workload, chunks),
        *opacus_contenders.build(workload, chunks),
    ]
    packages = ("jax", "jax-privacy", "torch", "opacus")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, batch {batch_size}")
    print(f"Clipped updates agree to {check_agreement(contenders):.1e}\n", flush=True)

    timings = report(contenders, _ROUNDS.value)
    peers = [c for c in contenders if c.is_private and not c.name.startswith("dpshift")]
    finalists = sorted(peers, key=lambda c: timings[c])[:3]
    timings = report([contenders[0], *finalists], _FINAL_ROUNDS.value)
    peer = min(finalists, key=lambda c: timings[c])
    ratio = timings[peer] / timings[contenders[0]]
    print(f"dpshift is {ratio:.2f} times as fast as the fastest private peer, {peer.label}.")


if __name__ == "__main__":
    app.run(main)
