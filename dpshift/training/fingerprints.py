"""Measures a run's identity, which its checkpoint stores so that it serves no other run."""

import dataclasses
import functools
import hashlib
from collections import OrderedDict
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
from dpshift.training import batches
from dpshift.training.objective import ExampleLoss
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun

_LOSS = "the model, loss or augmentation"
_PROBED_STEPS, _PROBED_STARTS, _PROBED_ROWS = 3, 16, 128


def of_problem(problem: Problem) -> dict[str, Any]:
    """The part of a run's identity that it shares with the other runs of a stack."""
    loss = problem.loss
    return {
        "the data": _digest((problem.data, problem.membership)),
        "the validation rows": _digest(problem.validation),
        "the starting variables": _digest(problem.variables),
        "what is frozen": _digest(problem.fixed),
        "averaging": problem.averaging,
        "group_step_size": problem.group_step_size,
        "multiplicity": int(loss.multiplicity),
        "patience": problem.patience and int(problem.patience),
        "precision": loss.precision,
    }


def of_run(problem: Problem, optimizer_of: OptimizerOf, run: StackedRun) -> dict[str, Any]:
    """A run's own part: its plan, and what its optimiser and loss compute on fixed inputs.

    Such numbers stay the same across releases of JAX. They are stored, so the inputs must stay.
    """
    plan = {f"the plan's {name}": repr(value) for name, value in run.plan.as_record().items()}
    variables, loss = problem.start(run)[1], jax.jit(_loss(problem))
    patterned = variables | {"params": jax.tree.map(_pattern, variables["params"])}
    params = problem.frozen.trainable(patterned["params"])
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
    example = jax.tree.map(_pattern, batches.example(problem.data))
    start = jax.tree.leaves(variables["params"]) if problem.has_given_start(run) else []
    with jax.default_matmul_precision("highest"):
        return plan | {
            "checkpoint_steps": repr(sorted(map(int, run.checkpoint_steps))),
            "the optimiser": [float(x) for x in sizes_from(patterned["params"], np.int32(0))],
            "the optimiser's schedule": [float(sizes_from(params, n)[-1]) for n in later],
            _LOSS: [float(loss(patterned, example, key))],
            f"{_LOSS}, on some rows": [float(loss(patterned, row, key)) for row in _rows(problem)],
            "the starting values": [_weighed(leaf) for leaf in start],
        }


def programs(
    problem: Problem, optimizer_of: OptimizerOf, run: StackedRun
) -> dict[str, dict[str, str]]:
    """Digests of the programs of the loss and the optimiser, under the libraries' versions.

    A program's text shows any change, but can be compared only under the same versions.
    """
    variables, loss = jax.eval_shape(lambda: problem.start(run)[1]), _loss(problem)

    def gradient(variables: Any, example: Any, key: jax.Array) -> Any:
        return jax.value_and_grad(lambda p: loss(variables | {"params": p}, example, key))(
            variables["params"]
        )

    def update(params: Any) -> Any:
        optimizer = optimizer_of(**run.settings)
        return optimizer.update(params, optimizer.init(params), params)

    def digest(f: Callable[..., Any], *arguments: Any) -> str:
        if isinstance(variables["params"], OrderedDict):  # Keras's names change with each build
            f = functools.partial(_leaves_of, f)
        text = jax.jit(f).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    libraries = (jax, flax, optax, version)
    versions = " ".join([*(m.__version__ for m in libraries), str(jnp.result_type(float))])
    key = jax.random.key(0, impl="threefry2x32")
    with jax.default_matmul_precision("highest"):
        return {
            versions: {
                _LOSS: digest(gradient, variables, batches.example(problem.data), key),
                "the optimiser": digest(update, problem.frozen.trainable(variables["params"])),
            }
        }


def _leaves_of(f: Callable[..., Any], *arguments: Any) -> list[Any]:
    return jax.tree.leaves(f(*arguments))


def of_seed(key: jax.Array) -> str | None:
    """A digest that tells seeded keys apart. Nothing of a secret key is ever stored."""
    return None if is_secret(key) else _digest(jax.random.key_data(key))


def _loss(problem: Problem) -> ExampleLoss:
    return dataclasses.replace(problem.loss, precision="float32")


def _rows(problem: Problem) -> Iterator[Any]:
    """One training row of each label, for as many labels as are probed."""
    y = jax.tree.leaves(problem.data[1])[0]
    y = y[:_PROBED_ROWS] if isinstance(y, lazy.LazyRows) and y.is_indexed else np.asarray(y)
    firsts = np.unique(y.reshape(len(y), -1)[:, 0], return_index=True)[1]
    places = np.unique(np.linspace(0, len(firsts) - 1, _PROBED_ROWS).astype(int))
    for row in firsts[places]:
        yield jax.tree.map(lambda x: x[0], lazy.read(problem.data, np.array([row])))


def _weighed(leaf: jax.Array) -> float:
    """One number that changes if any value of the array changes in size or place."""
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
        if isinstance(leaf, lazy.LazyRows) and leaf.is_indexed:
            lazy.update_digest(digest, "the", leaf)
        elif not is_key(leaf):
            for block in lazy.blocks(leaf) if isinstance(leaf, lazy.LazyRows) else [leaf]:
                digest.update(np.asarray(block).tobytes())
    return digest.hexdigest()[:16]
