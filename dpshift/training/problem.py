"""The arguments of training, checked: a `Problem` that runs share, and what each run has alone."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.privacy import clipping, keys
from dpshift.privacy.clipping import batchnorm
from dpshift.privacy.plan import Plan
from dpshift.training import batches, group_dro, network, optimizers, row_checks
from dpshift.training.batches import Membership
from dpshift.training.devices import mesh_of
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
    squared_error,
)
from dpshift.training.optimizers import OptimizerOf


@dataclasses.dataclass(frozen=True, eq=False)
class StackedRun:
    """One run of `train_stacked`: what it does not share with the others.

    Attributes:
      key: draws its batches and noise. Only a `secret_key()` gives a guarantee.
      plan: its sampling, clipping and noise.
      settings: the numbers, by name, from which its optimiser is built.
      init_key: initialises a linen model; by default it is derived from `key`.
      checkpoint_steps: the numbers of steps after which to keep the model in memory.
      checkpoint: a file that the run is saved to, and goes on from.

    >>> import dpshift
    >>> plan = dpshift.Plan(
    ...     num_examples=100, batch_size=10, steps=50, noise_multiplier=2.0, clip_norm=1.0
    ... )
    >>> run = dpshift.StackedRun(dpshift.secret_key(), plan, {"learning_rate": 0.1})
    >>> run.plan.steps
    50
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
        """What a compiled step depends on. Runs of one kind can share a stack."""
        plan, settings = self.plan, jax.tree.structure(dict(self.settings))
        shapes: Any = (plan.num_examples, plan.batch_size, len(plan.group_sizes), plan.num_groups)
        shapes += (self.key.dtype,)
        return *shapes, len(plan.sampler_rates().counts), math.isinf(plan.clip_norm), settings


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The model, the data and the options of `train`. Make it with `Problem.of`.

    Attributes:
      data: `(inputs, labels)`, as pytrees of arrays that are on the device unless they stream.
      loss: of one example under the model.
      variables: where every run starts; None if each run initialises the model.
      frozen: which of the model's "params" stay fixed.
      fixed: the same for all variables, as booleans shaped like a prefix of them.
      param_shapes: the shapes and types of the model's "params".
      shares_rows: whether the user's validation inputs were a view of the training inputs.
    """

    model: Model
    data: tuple[Any, Any]
    validation: tuple[Any, Any] | None
    membership: Membership
    loss: ExampleLoss
    variables: dict[str, Any] | None
    frozen: Frozen
    fixed: dict[str, Any]
    param_shapes: Any
    averaging: float
    group_step_size: float
    patience: int | None
    method: str
    mesh: Mesh | None
    shares_rows: bool

    @classmethod
    def of(
        cls,
        model: Model,
        data: Any,
        *,
        loss: Loss = cross_entropy,
        augment: Augment | None = None,
        multiplicity: int = 1,
        averaging: float = 0.0,
        groups: Any = None,
        units: Any = None,
        group_step_size: float = 0.0,
        variables: Any = None,
        frozen: Callable[[str], bool] | None = None,
        validation: Any = None,
        patience: int | None = None,
        method: str = "auto",
        precision: str = "float32",
        devices: Sequence[jax.Device] | None = None,
    ) -> Self:
        """Checks the arguments, which are those of `train`, and puts the data on the device."""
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
        averaging = checks.number("averaging", averaging, at_least=0, below=1)
        checks.one_of("method", method, clipping.METHODS)
        checks.one_of("precision", precision, PRECISIONS)
        mesh, groups = mesh_of(devices), None if groups is None else np.asarray(groups)
        membership = Membership(groups, batches.owners_of(units))
        model, variables = network.with_variables(model, variables)
        given = indexed.as_pair("data", data)
        held = None if validation is None else indexed.as_pair("validation", validation)
        arrays = row_checks.as_arrays("data", given)
        held_out = held and row_checks.as_arrays("validation", held)
        if held_out and len(set(map(jax.tree.structure, (held_out, arrays)))) > 1:
            raise DpshiftError("validation must have the same fields as data; lay it out alike")

        started = model if variables is None else (model, variables)
        structure, initial = network.split(jax.random.key(0), started, lazy.blank(arrays[0]))
        if loss is cross_entropy:
            network.check_gives_logits(model)
            _check_labels(structure, initial, arrays, held_out)
        params = initial.get("params", {})
        frozen_params = Frozen.resolve(frozen, params)
        flags = jax.tree.unflatten(jax.tree.structure(params), frozen_params.flags)
        fixed = dict.fromkeys(initial, True) | {"params": flags}
        return cls(
            model=model,
            data=arrays,
            validation=held_out,
            membership=membership,
            loss=ExampleLoss(structure, loss, augment, multiplicity, precision),
            variables=None if variables is None else initial,
            frozen=frozen_params,
            fixed=fixed | ({group_dro.WEIGHTS: False} if group_step_size else {}),
            param_shapes=jax.eval_shape(lambda: params),
            averaging=averaging,
            group_step_size=float(group_step_size),
            patience=patience,
            method=method,
            mesh=mesh,
            shares_rows=bool(patience and held and (data is validation or _is_view(given, held))),
        )

    @property
    def network(self) -> Network:
        """The model's structure, without its variables."""
        return self.loss.network

    @functools.cached_property
    def rows(self) -> Any:
        """The arrays of which the objective gets one row at a time."""
        groups = [jnp.asarray(self.membership.groups)] if self.group_step_size else []
        return self.membership.with_groups((*self.data, *groups))

    def batch_rows(self, plan: Plan) -> float:
        """The expected number of rows in a batch, whose `batch_size` may count persons."""
        return plan.batch_size * (lazy.count(self.data) / plan.num_examples)

    def initial(self, key: jax.Array) -> dict[str, Any]:
        """The model's starting variables. `key` initialises a linen model that was given none."""
        return self.variables or network.split(key, self.model, lazy.blank(self.data[0]))[1]

    def start(self, run: StackedRun) -> tuple[jax.Array, dict[str, Any]]:
        """The key of a run's steps, and the variables that they start from.

        A secret key gives new ones at each call, so that no two runs share noise.
        """
        default_init_key, key = jax.random.split(keys.fresh(run.key))
        init_key = keys.ordinary(default_init_key if run.init_key is None else run.init_key)
        variables = self.initial(init_key)
        if self.group_step_size:
            variables = variables | {group_dro.WEIGHTS: jnp.zeros(len(run.plan.group_sizes))}
        return key, variables

    def has_given_start(self, run: StackedRun) -> bool:
        """Whether the caller, and not the run's key, decides how the model is initialised."""
        return run.init_key is not None or not isinstance(self.model, nn.Module)

    def objective(self, run: StackedRun) -> tuple[Objective, dict[str, Any]]:
        """What the steps of this run differentiate, and the shapes of its variables."""
        shapes = jax.eval_shape(lambda: self.start(run)[1])
        loss = group_dro.WeightedLoss(self.loss) if self.group_step_size else self.loss
        frozen = Frozen.resolve(self.fixed, shapes)
        return Objective.of(run.plan, loss, frozen, False, True, self.method), shapes

    def optimizer(self, of: OptimizerOf) -> OptimizerOf:
        """The user's optimiser of the "params", extended to all variables."""
        step_size, of = self.group_step_size, optimizers.OnParams(of)
        return group_dro.WithWeightUpdates(of, step_size) if step_size else of

    def check_run(self, run: StackedRun) -> None:
        """Refuses a run whose plan does not fit the data."""
        plan, groups = run.plan, self.membership.groups
        self.membership.check(plan, lazy.count(self.data))
        count = plan.num_groups or len(plan.group_sizes)
        if groups is not None and not np.isin(groups, range(count)).all():
            raise DpshiftError(
                f"groups run from {groups.min()} to {groups.max()}, but the plan has {count} "
                f"{'groups' if plan.num_groups else 'group_sizes'}; number them from 0"
            )
        if self.group_step_size and plan.num_groups:
            raise DpshiftError("GroupDRO needs group_sizes in the plan; give them, not num_groups")
        for step in run.checkpoint_steps:
            checks.integer("each of checkpoint_steps", step, at_least=0, at_most=plan.steps)

    def check_step(self, optimizer_of: OptimizerOf, run: StackedRun) -> None:
        """Refuses an optimiser that cannot update the model, and a loss that is never finite."""
        trainable = self.frozen.trainable(self.param_shapes)
        optimizers.check_updates(optimizer_of(**run.settings), trainable)
        # Clipping would leave out every row, where ordinary SGD shows the fault by diverging.
        is_users = self.loss.loss not in (cross_entropy, squared_error)
        if is_users and math.isfinite(run.plan.clip_norm):
            variables = group_dro.without_weights(self.start(run)[1])
            example = batches.example(self.data)
            batchnorm.refuse_updates(self.loss, variables, example, jax.random.key(0))
            row_checks.check_loss(self.loss, self.frozen, variables, self.data)

    def check_held_out(self) -> None:
        """Early stopping adds no noise, so it must not read a training row."""
        if self.shares_rows:
            raise row_checks.overlap_error()
        if self.patience and self.validation:
            row_checks.check_held_out(self.data, self.validation)


def _check_labels(structure: Network, variables: Any, *pairs: Any) -> None:
    logits = jax.eval_shape(structure.apply, variables, network.as_inputs(lazy.blank(pairs[0][0])))
    if not hasattr(logits, "shape"):
        raise DpshiftError("the model has several outputs; pass a loss that takes them all")
    for _, labels in filter(None, pairs):
        check_labels(labels, logits.shape[-1])


def _is_view(data: tuple[Any, Any], validation: tuple[Any, Any]) -> bool:
    """Whether the inputs share memory. A part that is the same for all rows may be shared."""

    def shares(one: Any, other: Any) -> bool:
        are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
        return one is other or (are_arrays and np.shares_memory(one, other))

    return all(jax.tree.leaves(jax.tree.map(shares, data[0], validation[0])))
