"""Fingerprints of the parts that were given from Python, which no setting describes.

They tell whether a folder's study had the same model, loss, optimiser, augmentation and shift. Each
part is called by itself on fixed inputs: its compiled program would change with JAX's releases, and
a run's results with dpshift's arithmetic. The numbers are stored in study folders, under "probes",
so the inputs here must never change.
"""

import collections
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.data import lazy
from dpshift.data.dataset import Dataset, Split
from dpshift.storage.identity import Tolerance, differences
from dpshift.studies.base import CustomParts, OwnMetric, PlannedStudy, Scenario
from dpshift.studies.shift.plan import checked_model
from dpshift.studies.shift.run import ShiftRun
from dpshift.training import network
from dpshift.training.objective import Frozen

# For each thing that was measured: a digest, or numbers that may differ by rounding.
Fingerprint = dict[str, str | list[float]]
_ROWS, _VIEWS, _LABELS, _FIRST_STEPS = 16, 64, 256, 3
_GRADIENT = "gradient norms"
_ROUNDING = Tolerance(of_largest=1e-4)
# Rounding can put a ReLU on its other side, which a gradient shows.
_OF_GRADIENTS = _ROUNDING._replace(of_each=1e-2)
# Sizes of gradients and parameters. Adam's epsilon, weight decay and clipping each show at one.
_SCALES = np.array([[1e-7, 1], [1e-2, 1e3], [1, 1], [1e3, 1]], np.float32)


def of(custom: CustomParts, planned: PlannedStudy) -> dict[str, Fingerprint]:
    """The fingerprint of each part. It is empty for one that fails on the fixed inputs."""
    first = (run for run in planned.runs if not run.is_reserve)
    runs = [run.source for run in first if isinstance(run.source, ShiftRun)]
    found: dict[str, Fingerprint] = (
        {"features": {"weights": planned.weights}} if planned.weights else {}
    )
    ways = {"model": _model, "loss": _loss, "optimizer": _optimizer, "augment": _augment}
    ways |= {"variables": _variables, "frozen": _frozen}

    def of_part(name: str) -> Fingerprint:
        owner, _, part = name.rpartition(".")
        if owner == "metrics":
            return _metric(custom.metrics[part], planned.scenarios[0].dataset)
        if part == "shift":
            return _shift(planned.scenarios)
        # The study's own part serves the methods that have none of theirs.
        owners = {method: method for method, own in custom.by_method.items() if part in own}
        return ways[part]([run for run in runs if owners.get(run.point.method, "") == owner])

    for part in custom.given():
        try:
            with jax.default_matmul_precision("highest"):
                found[part] = of_part(part)
        except Exception:  # training reports a real fault, in better words
            found[part] = {}
    return found


def changed_parts(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The parts, in words, in which two studies' records are not known to agree."""
    names = [record.get("own_parts") or {} for record in (one, other)]
    was, now = (record.get("probes", {}) for record in (one, other))
    changed = []
    ran = [set(record["config"].get("methods", ())) for record in (one, other)]
    owners = {"", "metrics", *set.intersection(*ran)}
    for part in (name for name in names[0] | names[1] if name.rpartition(".")[0] in owners):
        if names[0].get(part) != names[1].get(part):
            changed.append(f"the {part} given from Python")
        elif not was.get(part, {}).keys() & now.get(part, {}).keys():
            changed.append(f"the {part} given from Python, or cannot be compared in it")
    return changed + [
        f"the {part} given from Python" if part in names[0] else "the features' weights"
        for part in was
        if part in now and part.rpartition(".")[0] in owners and not _agree(was[part], now[part])
    ]


def _agree(was: Fingerprint, now: Fingerprint) -> bool:
    """Whether everything that both have measured is equal, up to rounding."""
    return not any(
        differences({name: was[name]}, now, _OF_GRADIENTS if name == _GRADIENT else _ROUNDING)
        for name in was.keys() & now.keys()
    )


def _normal(seed: int, *shape: int) -> np.ndarray:
    """Normal draws from the one generator that NumPy promises never to change."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def _normal_like(seed: int, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    drawn = [_normal(seed + n, *leaf.shape).astype(leaf.dtype) for n, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, drawn)


def _summary(tree: Any) -> list[float]:
    """The norm of all a pytree's numbers as one vector, and three random projections of it."""
    leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.number)]
    flat = np.concatenate([np.asarray(leaf, float).ravel() for leaf in leaves])
    flat = np.nan_to_num(flat, nan=0.5, posinf=2, neginf=-2)
    return [float(np.linalg.norm(flat)), *(float(flat @ _normal(n, len(flat))) for n in range(3))]


def _key() -> jax.Array:
    return jax.random.key(0, impl="threefry2x32")


def _inputs(run: ShiftRun, count: int) -> Any:
    train = run.scenario.dataset.train
    return jax.device_put(lazy.read(train.x, np.linspace(0, len(train) - 1, count).astype(int)))


def _variables(runs: Sequence[ShiftRun]) -> Fingerprint:
    return {"values": _summary(jax.tree.map(jnp.asarray, runs[0].custom.variables))}


def _frozen(runs: Sequence[ShiftRun]) -> Fingerprint:
    first = runs[0]
    params = checked_model(first.config, first.custom, first.scenario.dataset)[1]
    return {"flags": _digest(np.array(Frozen.resolve(first.custom.frozen, params).flags))}


def _model(runs: Sequence[ShiftRun]) -> Fingerprint:
    """Its initial parameters, and its outputs and gradient norms on a few training rows."""
    x = _inputs(runs[0], _ROWS)
    structure, variables = network.split(_key(), runs[0].model, lazy.take(x, np.arange(1)))
    start = variables["params"]
    # A layer that starts at zero would hide those before it.
    moved = jax.tree.map(
        lambda p, step: p + step / (4 * np.prod(p.shape[:-1]) ** 0.5), start, _normal_like(0, start)
    )

    @jax.jit
    def measure(variables: Any, params: Any, x: jax.Array) -> Any:
        def apply(params: Any, key: jax.Array | None = None) -> jax.Array:
            return structure.apply(variables | {"params": params}, network.as_inputs(x), key)

        training, pullback = jax.vjp(functools.partial(apply, key=_key()), params)
        gradients = jax.tree.leaves(pullback(_normal_like(0, training)))
        return apply(params), training, jnp.nan_to_num(jnp.stack(list(map(_norm, gradients))))

    scoring, training, norms = measure(variables, moved, x)
    return {
        "starting values": _summary(start),
        "outputs": _summary(scoring),
        "outputs in training": _summary(training),
        _GRADIENT: norms.tolist(),
    }


def _norm(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x.astype(jnp.float32).ravel())


def _loss(runs: Sequence[ShiftRun]) -> Fingerprint:
    """Its values and gradients at every class, or across the range of a regression's targets."""
    dataset, loss = runs[0].scenario.dataset, runs[0].custom.loss
    assert loss
    labels = np.unique(np.concatenate([s.dataset.train.y for s in {run.scenario for run in runs}]))
    places = np.linspace(0, len(labels) - 1, max(_LABELS, 2 * len(dataset.class_names)))
    y = labels[places.round().astype(int)]
    of_one = network.trace(runs[0].model, dataset.train.x)[2]
    usual = _normal_like(0, jax.tree.map(lambda x: np.empty((len(y), *x.shape), "f"), of_one))
    outputs = {f"outputs of {n:g}": jax.tree.map(lambda x, n=n: n * x, usual) for n in (0.3, 3, 30)}
    outputs["probabilities"] = jax.tree.map(lambda x: 1 / (1 + np.exp(x)), usual)
    measure = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    return {
        f"{what} at {name}": _summary(found)
        for name, output in outputs.items()
        for what, found in zip(("value", "gradient"), measure(output, y), strict=True)
    }


def _metric(metric: OwnMetric, dataset: Dataset) -> Fingerprint:
    """Its values for made-up outputs of several sizes, at the labels of the test rows."""
    y = dataset.test.y
    usual = _normal(0, len(y), len(dataset.class_names) or 1).astype(float)
    return {"values": _summary(np.array([metric(size * usual, y) for size in (0.3, 3, 30)]))}


def _augment(runs: Sequence[ShiftRun]) -> Fingerprint:
    augment, x = runs[0].custom.augment, network.as_inputs(_inputs(runs[0], _VIEWS))
    assert augment
    return {"views": _summary(jax.jit(jax.vmap(augment))(jax.random.split(_key(), _VIEWS), x))}


def _optimizer(runs: Sequence[ShiftRun]) -> Fingerprint:
    """Its first updates on the model's shapes, and all of a run's on a tiny copy of them."""
    first, lengths = runs[0], collections.defaultdict(set)
    assert first.custom.optimizer
    for run in runs:
        lengths[run.point.learning_rate].add(run.plan.steps)
    shapes = checked_model(first.config, first.custom, first.scenario.dataset)[1]
    small = jax.tree.map(lambda p: np.empty([min(n, 2) for n in p.shape], p.dtype), shapes)
    found: Fingerprint = {}
    for rate, steps in lengths.items():
        optimizer = first.custom.optimizer(rate)
        for size, like, counts in (("whole", shapes, {_FIRST_STEPS}), ("small", small, steps)):
            for scale, updates in enumerate(_updates(optimizer, like, max(counts))):
                name = f"rate {rate:g}, {size}, scale {scale}"
                found |= {f"{name}, {n} steps": _summary(updates[:n]) for n in sorted(counts)}
    return found


def _updates(optimizer: Any, like: Any, steps: int) -> list[np.ndarray]:
    """At each of the scales, a projection of every step's update."""

    @jax.jit
    def follow(scales: jax.Array, weights: jax.Array, one: Any, other: Any) -> jax.Array:
        params = jax.tree.map(lambda a: scales[1] * a, one)

        def step(state: Any, weight: jax.Array) -> tuple[Any, jax.Array]:
            grads = jax.tree.map(lambda a, b: scales[0] * (a + weight * b), one, other)
            update, state = optimizer.update(grads, state, params)
            parts = jax.tree.leaves(jax.tree.map(jnp.vdot, update, other))
            return state, jnp.stack(parts).sum()

        return jax.lax.scan(step, optimizer.init(params), weights)[1]

    fixed = (_normal(0, steps), _normal_like(1, like), _normal_like(10**6, like))
    return [np.asarray(follow(scales, *fixed)) for scales in _SCALES]


def _shift(scenarios: Sequence[Scenario]) -> Fingerprint:
    """A digest of all the rows that it makes."""
    found: Fingerprint = {}
    for scenario in scenarios:
        loaded: Callable[[Any], str] = functools.cache(lambda load: _rows_digest(load()))
        tests = [
            (test.name, test.severity, loaded(test.load), _digest(test.rows))
            for test in scenario.tests
        ]
        dataset = scenario.dataset
        splits = [split and _rows_digest(split) for split in (dataset.train, dataset.validation)]
        found[scenario.name] = _digest(repr((tests, splits, list(scenario.group_names))))
    return {"rows": _digest(repr(found))}


def _rows_digest(split: Split) -> str:
    digest = hashlib.sha256(repr(list(map(_digest, (split.y, split.groups, split.units)))).encode())
    lazy.update_digest(digest, "the shift", split.x)
    return digest.hexdigest()


def _digest(value: np.ndarray | str | None) -> str:
    is_text = isinstance(value, str | None)
    raw = str(value).encode() if is_text else np.asarray(value).tobytes()
    return hashlib.sha256(raw).hexdigest()[:16]
