"""The loss of one example under a network."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.privacy import clipping
from dpshift.privacy.clipping import leaf_paths
from dpshift.privacy.plan import Plan
from dpshift.training.batches import WeightedRows
from dpshift.training.network import Network, as_inputs

PRECISIONS = ("float32", "bfloat16")
# (one example's output or pytree of outputs, its label) -> scalar
Loss = Callable[[Any, jax.Array], jax.Array]
# (key, one input) -> input
Augment = Callable[[jax.Array, jax.Array], jax.Array]


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), label)


def check_labels(y: np.ndarray, classes: int) -> None:
    if y.ndim != 1 or y.dtype.kind not in "iu" or not np.all((y >= 0) & (y < classes)):
        raise DpshiftError(
            f"the model has {classes} outputs, so each label must be one integer from 0 to "
            f"{classes - 1}; recode the labels, or pass your own loss"
        )


def squared_error(output: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.square(output.astype(jnp.float32).reshape(()) - target) / 2


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    """Equal for equal parts, so that runs of one model share their compiled step."""

    network: Network
    loss: Loss
    augment: Augment | None
    multiplicity: int = 1
    precision: str = "float32"

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        x, y = as_inputs(example[0]), example[1]
        augment_key, model_key = jax.random.split(key)
        if self.augment and self.multiplicity > 1:
            view_keys = jax.random.split(augment_key, self.multiplicity)
            views = jax.vmap(self.augment, (0, None))(view_keys, x)
            outputs = self._outputs(self.network.of_each, variables, views, model_key)
            return jax.vmap(self.loss, (0, None))(outputs, y).mean()
        if self.augment:
            x = self.augment(augment_key, x)
        return self.loss(self._outputs(self.network.of_one, variables, x, model_key), y)

    def _outputs(
        self, apply: Callable[..., Any], variables: Any, x: jax.Array, key: jax.Array
    ) -> Any:
        if self.precision == "float32":
            return apply(variables, x, key)
        # Flax layers compute in the type that their inputs and parameters share.
        variables, x = _cast((variables, x), self.precision)
        return _cast(apply(variables, x, key), "float32")


def _cast(tree: Any, dtype: str) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


@dataclasses.dataclass(frozen=True)
class Frozen:
    """One flag for each leaf of the parameters."""

    flags: tuple[bool, ...]

    @classmethod
    def resolve(cls, frozen: Any, params: Any) -> Self:
        """From booleans shaped like a prefix of `params`, or a function of a parameter's path."""
        if callable(frozen):
            paths = leaf_paths(params)
            flags = [bool(frozen(path)) for path in paths]
            if paths and not any(flags):
                raise DpshiftError(f"frozen matches no parameter; paths look like {paths[0]!r}")
        else:
            try:
                flags = jax.tree.leaves(
                    jax.tree.broadcast(False if frozen is None else frozen, params)
                )
            except ValueError:
                flags = [frozen]
            if not all(isinstance(flag, bool | np.bool_) for flag in flags):
                raise DpshiftError(
                    "frozen must be booleans shaped like params, or a function of a path"
                )
        if all(flags):
            raise DpshiftError("there is no parameter left to train; freeze fewer")
        return cls(tuple(map(bool, flags)))

    def trainable(self, params: Any) -> Any:
        """`params` with None in place of what is frozen."""
        leaves, structure = jax.tree.flatten(params)
        kept = [None if flag else p for p, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, kept)

    def merged(self, trainable: Any, params: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        new = iter(jax.tree.leaves(trainable))
        merged = [p if flag else next(new) for p, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, merged)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is differentiated, and how. Plans that differ in sigma or clip norm share it."""

    loss_fn: Callable[..., Any]
    frozen: Frozen
    has_aux: bool
    has_key: bool
    method: str | None  # None leaves clipping out
    is_for_cpu: bool = dataclasses.field(default_factory=hardware.is_cpu)  # keeps programs apart

    @classmethod
    def of(
        cls, plan: Plan, loss_fn: Any, frozen: Frozen, has_aux: bool, has_key: bool, method: str
    ) -> Self:
        return cls(
            loss_fn, frozen, has_aux, has_key, None if math.isinf(plan.clip_norm) else method
        )

    def loss(self, params: Any, example: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """The loss and its aux output, whichever form `loss_fn` has."""
        checked = clipping.checked_loss(self.loss_fn, self.has_aux)
        example = example.example if isinstance(example, WeightedRows) else example
        return checked(params, example, key) if self.has_key else checked(params, example)
