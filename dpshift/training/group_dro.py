"""GroupDRO (Sagawa et al., 2020): a loss and an optimiser that favour the worst group.

The groups' log-weights are further variables beside the model's, so the usual step trains both.
Batches are balanced over the groups.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

WEIGHTS = "group_log_weights"


def without_weights(variables: dict[str, Any]) -> dict[str, Any]:
    """The model's own variables."""
    return {name: value for name, value in variables.items() if name != WEIGHTS}


@dataclasses.dataclass(frozen=True)
class WeightedLoss:
    """An example's loss times its group's weight. The group is the example's last entry.

    The gradient of a log-weight is minus its group's loss, so descent raises the worst one's.
    """

    loss: Callable[..., jax.Array]

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        loss = self.loss(without_weights(variables), example, key)
        log_weights, group, fixed = variables[WEIGHTS], example[-1], jax.lax.stop_gradient
        weight = jax.nn.softmax(fixed(log_weights))[group]
        ascent = (fixed(log_weights) - log_weights)[group] * fixed(loss)  # zero, with a gradient
        return len(log_weights) * (weight * loss + ascent)


def _roles(variables: dict[str, Any]) -> dict[str, str]:
    return {name: "weights" if name == WEIGHTS else "model" for name in variables}


@dataclasses.dataclass(frozen=True)
class WithWeightUpdates:
    """Plain steps on the log-weights, which is exponentiated gradient ascent on the weights."""

    optimizer_of: Callable[..., optax.GradientTransformation]
    step_size: float

    def __call__(self, **settings: Any) -> optax.GradientTransformation:
        parts = {"model": self.optimizer_of(**settings), "weights": optax.sgd(self.step_size)}
        return optax.partition(parts, _roles)
