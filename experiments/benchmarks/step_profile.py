"""Where dpshift's step spends its time: XLA's operations, from JAX's profiler.

python experiments/benchmarks/step_profile.py --model cifar_cnn --batch_size 256
"""

import collections
import functools
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from absl import app, flags

import meters
from jax_contenders import Dpshift
from workload import WORKLOADS

_MODEL = flags.DEFINE_enum("model", "cifar_cnn", list(WORKLOADS), "the model")
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 256, "the expected batch size", lower_bound=1)
_TOP = flags.DEFINE_integer("top", 12, "how many kinds of operation to list")


def operation_seconds(work: Callable[[], Any]) -> collections.Counter[str]:
    """By operation, summed over threads. A loop's time is that of the operations in it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    seconds: Any = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith(("while", "call")):
            seconds[event.name] += event.duration_ns / 1e9
    return seconds


def main(argv: list[str]) -> None:
    contender = Dpshift(WORKLOADS[_MODEL.value], _BATCH_SIZE.value)
    contender.steps(2)
    count = min(math.ceil(1 / meters.timed(functools.partial(contender.steps, 1))[0]), 200)
    wall, _ = meters.timed(functools.partial(contender.steps, count))
    kinds: Any = collections.Counter()
    for name, seconds in operation_seconds(functools.partial(contender.steps, count)).items():
        kinds[re.sub(r"\.\d+|\.clone", "", name)] += seconds
    print(f"{1e3 * wall / count:.3g} ms a step; {1e3 * kinds.total() / count:.3g} ms in operations")
    for kind, seconds in kinds.most_common(_TOP.value):
        print(f"{seconds / kinds.total():6.1%}  {kind}")


if __name__ == "__main__":
    app.run(main)
