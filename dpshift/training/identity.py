"""What tells one run from another, so that a checkpoint serves only its own."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import version
from dpshift.data import lazy
from dpshift.privacy.keys import is_key, is_secret
from dpshift.training import streaming
from dpshift.training.job import Job, StackedRun
from dpshift.training.losses import ExampleLoss
from dpshift.training.mechanism import OptimizerOf

_LOSS = "the model, loss or augmentation"
_PROBED_STEPS, _PROBED_STARTS, _PROBED_ROWS = 3, 16, 128


def of_job(job: Job) -> dict[str, Any]:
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


def of_run(job: Job, optimizer_of: OptimizerOf, run: StackedRun) -> dict[str, Any]:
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
    example = jax.tree.map(_pattern, streaming.example(job.data))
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


def programs(job: Job, optimizer_of: OptimizerOf, run: StackedRun) -> dict[str, dict[str, str]]:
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
                _LOSS: digest(gradient, variables, streaming.example(job.data), key),
                "the optimiser": digest(update, job.trainable(variables["params"])),
            }
        }


def of_seed(key: jax.Array) -> str | None:
    return None if is_secret(key) else _digest(jax.random.key_data(key))


def _loss(job: Job) -> ExampleLoss:
    return dataclasses.replace(job.example_loss, precision="float32")


def _rows(job: Job) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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
