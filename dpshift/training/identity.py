"""What tells one run from another, so that a checkpoint serves only its own."""

import dataclasses
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.data import lazy
from dpshift.privacy.keys import is_key
from dpshift.training import streaming
from dpshift.training.job import Job, StackedRun
from dpshift.training.mechanism import OptimizerOf

_PROBED_STEPS = 3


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
    """Functions are compared by what they compute: their text changes with JAX's releases."""
    plan = {f"the plan's {name}": repr(value) for name, value in vars(run.plan).items()}
    variables = job.begin(run)[1]
    params = jax.tree.map(_pattern, variables["params"])
    loss = dataclasses.replace(job.example_loss, precision="float32")

    def updates(params: Any) -> list[Any]:
        optimizer = optimizer_of(**run.settings)
        state, sizes = optimizer.init(params), []
        for step in range(_PROBED_STEPS):
            grads = jax.tree.map(lambda p, step=step: jnp.cos(9 * p + step), params)
            update, state = optimizer.update(grads, state, params)
            sizes.append(sum(jnp.abs(u).mean() for u in jax.tree.leaves(update)))
        return sizes

    example = jax.tree.map(_pattern, streaming.example(job.data))
    probe = (variables | {"params": params}, example, jax.random.key(0, impl="threefry2x32"))
    with jax.default_matmul_precision("highest"):
        return plan | {
            "checkpoint_steps": repr(sorted(map(int, run.checkpoint_steps))),
            "the optimiser": [float(size) for size in jax.jit(updates)(params)],
            "the model, loss or augmentation": [float(jax.jit(loss)(*probe))],
        }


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
