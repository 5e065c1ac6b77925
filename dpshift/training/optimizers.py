"""A run's optimiser: made from its settings, and checked before the first step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from dpshift.checks import DpshiftError
from dpshift.privacy import clipping
from dpshift.privacy.clipping.terms import widen

# From a run's settings, by name, to its optimiser.
OptimizerOf = Callable[..., optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Constant:
    """An optimiser with no settings, equal for equal optimisers so that they share a program."""

    optimizer: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


@dataclasses.dataclass(frozen=True)
class OnParams:
    """Shows an optimiser the "params" entry of a model's variables, which its masks name."""

    optimizer_of: OptimizerOf

    def __call__(self, **settings: Any) -> optax.GradientTransformation:
        inner = self.optimizer_of(**settings)

        def update(grads: Any, state: Any, variables: Any = None) -> Any:
            updates, state = inner.update(grads["params"], state, variables["params"])
            return grads | {"params": updates}, state

        return optax.GradientTransformation(lambda held: inner.init(held["params"]), update)


def checked(optimizer: Any, settings: Mapping[str, Any]) -> OptimizerOf:
    """A user's optimiser, or function that makes one, as a function that takes these settings."""
    of = Constant(optimizer) if hasattr(optimizer, "update") else optimizer
    try:
        jax.eval_shape(lambda traced: check_optimizer(of(**traced)), dict(settings))
    except TypeError as error:
        raise DpshiftError(
            f"cannot build an optimiser from the settings {sorted(settings)} "
            f"({str(error).splitlines()[0]}); optimizer must take them by name as traced "
            "numbers, so fix any other argument with functools.partial"
        ) from error
    return of


def check_optimizer(optimizer: Any) -> None:
    """Refuses what is not an optax optimiser."""
    if not hasattr(optimizer, "update"):
        raise DpshiftError("optimizer must be an optax optimiser, such as optax.adam(1e-3)")


def check_updates(optimizer: optax.GradientTransformation, trainable: Any) -> None:
    """Traces one update, and explains why an optimiser cannot take it."""

    def update(params: Any) -> Any:
        grads = jax.tree.map(widen, params)
        return optimizer.update(grads, optimizer.init(grads), params)

    try:
        jax.eval_shape(update, trainable)
    except (TypeError, ValueError) as error:
        problem = str(error).strip().partition("\n")[0][:200]
        if "missing" in problem and "argument" in problem:
            raise DpshiftError(
                "the optimiser needs more than gradients, such as the loss, and the loss is not "
                f"private ({problem}); use a schedule that is fixed beforehand"
            ) from error
        raise DpshiftError(
            f"the optimiser cannot update these parameters ({problem}); the paths of its masks "
            f"and labels must look like {clipping.leaf_paths(trainable)[0]!r}"
        ) from error
