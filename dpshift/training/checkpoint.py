"""A run's state on disk, so that it goes on after a crash with its spent steps counted.

No key is stored. Under the same seeded key a run repeats exactly; otherwise its remaining steps
draw new batches and noise. Steps that a crash lost were never released, and so cost nothing.
"""

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from dpshift import checks, version
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.privacy.keys import is_key, is_secret
from dpshift.storage import archive
from dpshift.training import batches, devices
from dpshift.training.objective import ExampleLoss
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun

KIND, FORMAT_VERSION = "dpshift checkpoint", 2
_SECONDS = "DPSHIFT_CHECKPOINT_SECONDS"
_OLD_STATE = re.compile(r"^(progress/state/opt_state(?:/.*?)??)/params(?=/|$)")
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """Where a run is kept.

    Attributes:
      identity: by name, what may not change between attempts. Lists hold measured numbers.
      seed: tells seeded keys apart, so that one's finished run is not returned for another.
      programs: digests that may not change either, by the versions of the libraries that made them.
      is_final: whether the finished run is saved too, so that it is never trained twice.
      is_writer: false in the processes that train along with the first.
      is_expendable: whether the run may start again if the file is damaged, as a seeded one may.
    """

    path: Path
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: str | None = None
    programs: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    is_final: bool = False
    is_writer: bool = True
    is_expendable: bool = False

    def save(self, record: dict[str, Any], tree: Any) -> None:
        if self.is_writer:
            header = {"identity": self.identity, "seed": self.seed, "programs": self.programs}
            header |= record
            archive.save(self.path, KIND, FORMAT_VERSION, header, tree, is_secret=True)

    def load(self, mesh: Mesh | None) -> archive.Archive | None:
        """None if the run has not begun."""
        content = self.path.read_bytes() if self.is_writer and self.path.exists() else b""
        if not (content := devices.agreed_bytes(mesh, content)):
            return None
        try:
            stored = archive.load(self.path, KIND, FORMAT_VERSION, content)
        except DpshiftError:
            if self.is_expendable:
                return None
            raise
        stored = _from_version_1(stored) if stored.header["format_version"] == 1 else stored
        if name := next(self._differences(stored.header), None):
            raise DpshiftError(
                f"{self.path} holds a run that differs in {name}; go on with the same "
                "arguments, or name another checkpoint for a new run, which spends a new budget"
            )
        return stored

    def _differences(self, header: dict[str, Any]) -> Iterator[str]:
        yield from (n for n, was in header["identity"].items() if not self._has(n, was))
        for versions, digests in header["programs"].items():
            now = self.programs.get(versions, digests)
            yield from (name for name, was in digests.items() if now.get(name) != was)
        if header["is_finished"] and self.seed and header["seed"] not in (None, self.seed):
            yield "its seed"

    def _has(self, name: str, was: Any) -> bool:
        now = self.identity.get(name)
        if not (isinstance(was, list) and isinstance(now, list) and len(was) == len(now)):
            return bool(was == now)
        floor = 1e-6 * np.abs(np.nan_to_num(was, posinf=0, neginf=0)).max(initial=0)
        return np.allclose(was, now, rtol=1e-4, atol=floor, equal_nan=True)


def _from_version_1(stored: archive.Archive) -> archive.Archive:
    """Its optimiser saw the parameters under "params", and it says nothing of its keys."""
    arrays = {_OLD_STATE.sub(r"\1", name): array for name, array in stored.arrays.items()}
    header: Any = {"keys": "UNKNOWN", "seed": None, "programs": {}, "is_finished": False}
    return dataclasses.replace(stored, header=stored.header | header, arrays=arrays)


class Clock:
    """Says when it is time to save."""

    def __init__(self) -> None:
        given = checks.parse_number(os.environ.get(_SECONDS) or 60)
        self._seconds = checks.number(_SECONDS, given, at_least=0, allow_inf=True)
        self._started, self._next = math.nan, monotonic() + self._seconds

    def is_due(self) -> bool:
        self._started = monotonic()
        return self._started >= self._next

    def saved(self) -> None:
        """Follows an `is_due` that was true."""
        now = monotonic()
        self._next = now + (
            self._seconds and max(self._seconds, _SAVE_RATIO * (now - self._started))
        )


_LOSS = "the model, loss or augmentation"
_PROBED_STEPS, _PROBED_STARTS, _PROBED_ROWS = 3, 16, 128


def of_job(job: Problem) -> dict[str, Any]:
    loss = job.example_loss
    return {
        "the data": _digest((job.data, job.roster)),
        "the validation rows": _digest(job.validation),
        "the starting variables": _digest(job.given),
        "what is frozen": _digest(job.fixed),
        "averaging": job.averaging,
        "group_step_size": job.group_step_size,
        "multiplicity": int(loss.multiplicity),
        "patience": job.patience and int(job.patience),
        "precision": loss.precision,
    }


def of_run(job: Problem, optimizer_of: OptimizerOf, run: StackedRun) -> dict[str, Any]:
    """Functions are compared by what they compute, which holds across releases of JAX."""
    plan = {f"the plan's {name}": repr(value) for name, value in vars(run.plan).items()}
    variables, loss = job.begin(run)[1], jax.jit(_loss(job))
    patterned = variables | {"params": jax.tree.map(_pattern, variables["params"])}
    params = job.trainable(patterned["params"])
    optimizer, key = optimizer_of(**run.settings), jax.random.key(0, impl="threefry2x32")

    def updates(params: Any, first: jax.Array) -> list[Any]:
        def counting_from_first(x: Any) -> Any:
            is_count = jnp.shape(x) == () and jnp.result_type(x) == jnp.int32
            return x + first if is_count else x

        state, sizes = jax.tree.map(counting_from_first, optimizer.init(params)), []
        for step in range(_PROBED_STEPS):
            grads = jax.tree.map(lambda p, step=step: jnp.cos(9 * p + step), params)
            update, state = optimizer.update(grads, state, params)
            sizes.append(sum(jnp.abs(u).mean() for u in jax.tree.leaves(update)))
        return sizes

    sizes_from = jax.jit(updates)
    later = np.unique(np.linspace(0, run.plan.steps - 1, _PROBED_STARTS).astype(np.int32))
    example = jax.tree.map(_pattern, batches.example(job.data))
    start = jax.tree.leaves(variables["params"]) if job.has_own_start(run) else []
    with jax.default_matmul_precision("highest"):
        return plan | {
            "checkpoint_steps": repr(sorted(map(int, run.checkpoint_steps))),
            "the optimiser": [float(x) for x in sizes_from(patterned["params"], np.int32(0))],
            "the optimiser's schedule": [float(sizes_from(params, n)[-1]) for n in later],
            _LOSS: [float(loss(patterned, example, key))],
            f"{_LOSS}, on some rows": [float(loss(patterned, row, key)) for row in _rows(job)],
            "the starting values": [_weighed(leaf) for leaf in start],
        }


def programs(job: Problem, optimizer_of: OptimizerOf, run: StackedRun) -> dict[str, dict[str, str]]:
    """A program's text shows any change, but is the same only under the same libraries."""
    variables, loss = jax.eval_shape(lambda: job.begin(run)[1]), _loss(job)

    def gradient(variables: Any, example: Any, key: jax.Array) -> Any:
        return jax.value_and_grad(lambda p: loss(variables | {"params": p}, example, key))(
            variables["params"]
        )

    def update(params: Any) -> Any:
        optimizer = optimizer_of(**run.settings)
        return optimizer.update(params, optimizer.init(params), params)

    def digest(f: Callable[..., Any], *arguments: Any) -> str:
        text = jax.jit(f).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    libraries = (jax, flax, optax, version)
    versions = " ".join([*(m.__version__ for m in libraries), str(jnp.result_type(float))])
    key = jax.random.key(0, impl="threefry2x32")
    with jax.default_matmul_precision("highest"):
        return {
            versions: {
                _LOSS: digest(gradient, variables, batches.example(job.data), key),
                "the optimiser": digest(update, job.trainable(variables["params"])),
            }
        }


def of_seed(key: jax.Array) -> str | None:
    return None if is_secret(key) else _digest(jax.random.key_data(key))


def _loss(job: Problem) -> ExampleLoss:
    return dataclasses.replace(job.example_loss, precision="float32")


def _rows(job: Problem) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One of each label, as far as there is room."""
    x, y = job.data[0], np.asarray(job.data[1])
    firsts = np.unique(y.reshape(len(y), -1)[:, 0], return_index=True)[1]
    places = np.unique(np.linspace(0, len(firsts) - 1, _PROBED_ROWS).astype(int))
    for row in firsts[places]:
        yield np.asarray(x[np.array([row])])[0], y[row]


def _weighed(leaf: jax.Array) -> float:
    values = np.abs(np.asarray(leaf, np.float64)).ravel()
    return float(values @ np.cos(np.arange(values.size)) ** 2)


def _pattern(like: Any) -> np.ndarray:
    """Fixed values of a size that saturates no layer, and that are valid as labels or tokens."""
    wave = np.sin(np.arange(1, like.size + 1) ** 1.5).reshape(like.shape)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        most = 200 if like.dtype == np.uint8 and like.ndim else 0
        return (np.abs(wave) * most).astype(like.dtype)
    return (wave / np.sqrt(np.prod(like.shape[:-1]))).astype(np.float32)


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if not is_key(leaf):
            for block in lazy.blocks(leaf) if isinstance(leaf, lazy.LazyRows) else [leaf]:
                digest.update(np.asarray(block).tobytes())
    return digest.hexdigest()[:16]
