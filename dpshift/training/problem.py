"""What the runs of a stack share, checked once: the model, the data and how to train."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import clipping, keys
from dpshift.privacy.clipping import batchnorm
from dpshift.privacy.plan import Plan
from dpshift.training import batches, group_dro, optimizers, row_checks
from dpshift.training import devices as meshes
from dpshift.training import network as networks
from dpshift.training.batches import Membership, owners_of
from dpshift.training.network import Model, Network
from dpshift.training.objective import (
    PRECISIONS,
    Augment,
    ExampleLoss,
    Frozen,
    Loss,
    Objective,
    check_labels,
    cross_entropy,
)
from dpshift.training.optimizers import OnParams, OptimizerOf


@dataclasses.dataclass(frozen=True, eq=False)
class StackedRun:
    """One run of `train_stacked`. All but `settings` are as in `train`.

    Attributes:
      settings: the numbers, by name, from which its optimiser is built.
    """

    key: jax.Array
    plan: Plan
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    init_key: jax.Array | None = None
    checkpoint_steps: Collection[int] = ()
    checkpoint: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        keys.check_key(self.key)
        if not isinstance(self.plan, Plan):
            raise DpshiftError(f"plan must be a dpshift.Plan, not {type(self.plan).__name__}")

    @property
    def kind(self) -> tuple[Any, ...]:
        """Runs of one kind share a compiled program."""
        plan, settings = self.plan, jax.tree.structure(dict(self.settings))
        shapes = (plan.num_examples, plan.batch_size, len(plan.group_sizes), self.key.dtype)
        return *shapes, len(plan.sampler_rates().counts), math.isinf(plan.clip_norm), settings


class Problem:
    """The arguments are those of `train`."""

    def __init__(
        self,
        model: Model,
        data: tuple[Any, Any],
        *,
        loss: Loss = cross_entropy,
        augment: Augment | None = None,
        multiplicity: int = 1,
        averaging: float = 0.0,
        groups: Any = None,
        units: Any = None,
        group_step_size: float = 0.0,
        variables: Mapping[str, Any] | None = None,
        frozen: Callable[[str], bool] | None = None,
        validation: tuple[Any, Any] | None = None,
        patience: int | None = None,
        method: str = "auto",
        precision: str = "float32",
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        if patience is not None:
            checks.integer("patience", patience, at_least=1)
            if validation is None:
                raise DpshiftError(
                    "early stopping needs validation data; pass it, or drop patience"
                )
        if checks.integer("multiplicity", multiplicity, at_least=1) > 1 and augment is None:
            raise DpshiftError(
                "multiplicity repeats an augmentation; pass augment, or leave it at 1"
            )
        if checks.number("group_step_size", group_step_size, at_least=0) and groups is None:
            raise DpshiftError("GroupDRO needs groups, and their sizes in the plan; pass both")
        self.averaging = checks.number("averaging", averaging, at_least=0, below=1)
        self.method = checks.one_of("method", method, clipping.METHODS)
        self.mesh, self.loss, self.patience = meshes.mesh_of(devices), loss, patience
        self.roster = Membership(None if groups is None else np.asarray(groups), owners_of(units))
        self.data = row_checks.as_arrays("data", data)
        self.validation = validation and row_checks.as_arrays("validation", validation)
        self._given_inputs = (data[0], validation and validation[0])
        self._model, self.group_step_size = model, float(group_step_size)
        self._blank = jnp.zeros_like(self.data[0][:1])
        self.network, initial = networks.split(jax.random.key(0), model, self._blank)
        self.given = None if variables is None else dict(variables)
        shapes = functools.partial(jax.tree.map, jnp.shape)
        if variables is not None and shapes(self.given) != shapes(initial):
            raise DpshiftError("variables must be shaped like the result of model.init")
        if loss is cross_entropy:
            _check_labels(self.network, initial, self.data, self.validation)

        params = initial.get("params", {})
        self._params, self._frozen = jax.eval_shape(lambda: params), Frozen.resolve(frozen, params)
        flags = jax.tree.unflatten(jax.tree.structure(params), self._frozen.flags)
        self.fixed = dict.fromkeys(initial, True) | {"params": flags}
        self.example_loss = ExampleLoss(
            self.network,
            loss,
            augment,
            multiplicity,
            checks.one_of("precision", precision, PRECISIONS),
        )
        if group_step_size:
            self.fixed |= {group_dro.WEIGHTS: False}

    @functools.cached_property
    def rows(self) -> Any:
        """What the loss gets one row of."""
        groups = [jnp.asarray(self.roster.groups)] if self.group_step_size else []
        return self.roster.with_shares((*self.data, *groups))

    def batch_rows(self, plan: Plan) -> float:
        """The expected number of rows in a batch, which may be of persons."""
        return plan.batch_size * (len(self.data[1]) / plan.num_examples)

    def check(self, plan: Plan) -> None:
        self.roster.check(plan, len(self.data[1]))
        numbers = self.roster.groups
        if numbers is not None and not np.isin(numbers, range(len(plan.group_sizes))).all():
            raise DpshiftError(
                f"groups run from {numbers.min()} to {numbers.max()}, but the plan has "
                f"{len(plan.group_sizes)} group_sizes; number them from 0"
            )

    def check_held_out(self) -> None:
        """Early stopping adds no noise, so it must not read a training row."""
        if self.patience and self.validation:
            if _is_view(*self._given_inputs):
                raise row_checks.overlap_error()
            row_checks.check_held_out(self.data, self.validation)

    def check_loss(self, run: StackedRun) -> None:
        """Clipping would leave out every row, where ordinary SGD shows the fault by diverging."""
        if self.loss is not cross_entropy and math.isfinite(run.plan.clip_norm):
            start = self.begin(run)[1]
            start = {name: x for name, x in start.items() if name != group_dro.WEIGHTS}
            example = batches.example(self.data)
            batchnorm.refuse_updates(self.example_loss, start, example, jax.random.key(0))
            row_checks.check_loss(self.example_loss, self._frozen, start, self.data)

    def check_optimizer(self, of: OptimizerOf, run: StackedRun) -> None:
        optimizers.check_updates(of(**run.settings), self.trainable(self._params))

    def trainable(self, params: Any) -> Any:
        return self._frozen.trainable(params)

    def has_own_start(self, run: StackedRun) -> bool:
        """Whether the caller, and not the run's key, decides the starting values."""
        return run.init_key is not None or isinstance(self._model, nnx.Module)

    def begin(self, run: StackedRun) -> tuple[jax.Array, dict[str, Any]]:
        """The key of a run's steps, and the variables that they start from.

        A secret key gives new ones at each call, so that no two runs share noise.
        """
        default_init_key, key = jax.random.split(keys.fresh(run.key))
        init_key = keys.ordinary(default_init_key if run.init_key is None else run.init_key)
        start = self.given or networks.split(init_key, self._model, self._blank)[1]
        if self.group_step_size:
            start = start | {group_dro.WEIGHTS: jnp.zeros(len(run.plan.group_sizes))}
        return key, start

    def objective(self, plan: Plan, start: dict[str, Any]) -> Objective:
        frozen = Frozen.resolve(self.fixed, start)
        loss: Callable[..., jax.Array] = self.example_loss
        loss = group_dro.WeightedLoss(loss) if self.group_step_size else loss
        return Objective.of(plan, loss, frozen, False, True, self.method)

    def optimizer(self, of: OptimizerOf) -> OptimizerOf:
        step_size, of = self.group_step_size, OnParams(of)
        return group_dro.WithWeightUpdates(of, step_size) if step_size else of


def _check_labels(network: Network, variables: Any, *pairs: Any) -> None:
    first = networks.as_inputs(pairs[0][0][:1])
    logits = jax.eval_shape(network.apply, variables, first)
    if not hasattr(logits, "shape"):
        raise DpshiftError("the model has several outputs; pass a loss that takes them all")
    for _, labels in filter(None, pairs):
        check_labels(np.asarray(labels), logits.shape[-1])


def _is_view(one: Any, other: Any) -> bool:
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return one is other or (are_arrays and np.shares_memory(one, other))
