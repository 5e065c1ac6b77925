"""The speed of DP-SGD: dpshift beside plain JAX, vmap, jax_privacy and every Opacus mode.

    pip install ".[benchmarks]"
    python experiments/benchmarks/speed.py [--out speed.json]
    python experiments/benchmarks/speed.py --gpu_targets

It needs no dataset, and prints Markdown. Contenders have the same model, weights, precision and
update, and draw Poisson batches. Their clipped gradients must agree before anything is timed.
"""

import functools
import importlib.metadata
import json
import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from absl import app, flags

# PyTorch needs its share of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

import dpshift
import gpu_checks
import grid_cell
import growth_cells
import speed_tables
import stack_cells
import step_cells
from dpshift import hardware
from dpshift.storage.files import write_text
from jax_contenders import PLAIN
from step_cells import Effort
from workload import IS_CPU, WORKLOADS

_SOURCE = Path(dpshift.__file__).parent
_GPU_SECONDS = 450  # no cell starts later, so that the last ends within ten minutes
_PARTS = ("checks", "steps", "compiling", "sampling", "stacks", "memory", "grid")
_WANTED = flags.DEFINE_list("parts", list(_PARTS), "which parts to run")
_MODELS = flags.DEFINE_list("models", list(WORKLOADS), "the models whose steps are timed")
_BATCHES = flags.DEFINE_list("batch_sizes", [], "in place of each model's small and large one")
_ONLY = flags.DEFINE_multi_string("contender", [], "one to time beside dpshift; by default all")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "timed turns of each contender", lower_bound=1)
_TARGETS = flags.DEFINE_boolean("gpu_targets", False, "check a GPU, then time it for ten minutes")
_OUT = flags.DEFINE_string("out", None, "a JSON file that keeps finished cells, to go on from")
for _list, _known in ((_WANTED, _PARTS), (_MODELS, WORKLOADS)):
    flags.register_validator(
        _list, functools.partial(set.issuperset, set(_known)), f"choose from {', '.join(_known)}"
    )
flags.register_validator(
    _BATCHES,
    lambda sizes: all(size.isdecimal() and 16 <= int(size) <= 50_000 for size in sizes),
    "give whole numbers from 16 to 50000",
)

# A cell's name is its part and what tells it from the others of that part.
Cell = tuple[tuple[Any, ...], Callable[[], Any]]


def _step(model: str, batch: int, effort: Effort) -> Cell:
    return ("steps", model, batch), lambda: step_cells.measure(WORKLOADS[model], batch, effort)


def _small_batches(effort: Effort) -> Iterator[Cell]:
    measure = functools.partial(stack_cells.beside_opacus, WORKLOADS["cifar_cnn"], effort=effort)
    for batch in (16, 64):
        yield ("small", batch), functools.partial(measure, batch)


def _memory() -> Cell:
    model = "grey_cnn" if IS_CPU else "cifar_cnn"
    return ("memory", model), lambda: step_cells.memory_by_batch(WORKLOADS[model])


def _gpu_targets() -> Iterator[Cell]:
    """In the order of their importance, since time may run out."""
    own = (PLAIN, step_cells.OURS_SEEDED, step_cells.OURS_BFLOAT16, step_cells.PLAIN_BFLOAT16)
    effort, opacus = Effort(3, 0.15, own, True), ("Opacus hooks", "Opacus ew", "Opacus ghost")
    yield ("checks",), gpu_checks.run
    peers = {"cifar_cnn": (*opacus, "jax_privacy"), "resnet18": opacus}
    for model in sorted(_MODELS.value, key=lambda model: model != "cifar_cnn"):
        with_peers = effort._replace(contenders=own + peers.get(model, ()))
        for batch in map(int, _BATCHES.value or WORKLOADS[model].batch_sizes[-1:]):
            yield _step(model, batch, with_peers)
    yield from _small_batches(Effort(3, 0.15))
    yield _memory()
    yield ("grid",), lambda: grid_cell.project(Effort(3, 0.15), (16, 64, 1024))


def _all_cells() -> Iterator[Cell]:
    effort = Effort(_ROUNDS.value, 0.4, tuple(_ONLY.value))
    for model in _MODELS.value:
        for batch in map(int, _BATCHES.value or WORKLOADS[model].batch_sizes):
            yield _step(model, batch, effort)
    for model in _MODELS.value:
        yield ("compiling", model), functools.partial(growth_cells.of_model, WORKLOADS[model])
    for taps in (9, 81, 801):
        yield ("compiling", f"kernel of {taps}"), functools.partial(growth_cells.of_kernel, taps)
    for rows in (10**5, 10**6, 10**7):
        yield ("sampling", rows), functools.partial(growth_cells.of_sampling, rows)
    for task in stack_cells.LINEAR_TASKS:
        yield ("stacks", *task), functools.partial(stack_cells.linear, task, min(effort.rounds, 3))
    yield from _small_batches(effort)
    yield _memory()
    yield ("grid",), lambda: grid_cell.project(effort, (16, 32, 64, 512))


def _machine() -> str:
    packages = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    if missing := [name for name in ("jax-privacy", "opacus") if name not in packages]:
        raise SystemExit(f'{missing[0]} is missing; run pip install ".[benchmarks]"')
    versions = [f"{name} {packages[name]}" for name in ("jax", "jax-privacy", "torch", "opacus")]
    return f"{jax.devices()[0].device_kind}, {hardware.cores()} cores; {', '.join(versions)}"


def main(argv: list[str]) -> None:
    if _TARGETS.value and hardware.is_cpu():
        raise SystemExit('JAX sees no GPU; install "jax[cuda13]", or leave --gpu_targets out')
    out, machine = _OUT.value and Path(_OUT.value), _machine()
    code = b"".join(path.read_bytes() for path in sorted(_SOURCE.rglob("*.py")))
    setting = [machine, _ROUNDS.value, _TARGETS.value, _ONLY.value, zlib.crc32(code)]
    kept = json.loads(out.read_text()) if out and out.exists() else {"setting": setting}
    if kept.get("setting") != setting:
        raise SystemExit(f"{out} is from other code, flags or hardware; name another file")
    cells, deadline = [], time.monotonic() + (_GPU_SECONDS if _TARGETS.value else math.inf)
    for name, measure in _gpu_targets() if _TARGETS.value else _all_cells():
        if name[0].replace("small", "stacks") not in _WANTED.value:
            continue
        if (label := " ".join(map(str, name))) not in kept and time.monotonic() < deadline:
            print(label, file=sys.stderr, flush=True)
            kept[label] = json.loads(json.dumps(measure()))
            if out:
                write_text(out, json.dumps(kept, indent=1))
        cells.append((name, kept.get(label)))
    print(machine, *speed_tables.tables(cells), sep="\n\n")
    if any(cell is None for _, cell in cells):
        print("Time ran out. With --out FILE, each run goes on from the last.", file=sys.stderr)


if __name__ == "__main__":
    app.run(main)
