"""GroupDRO (Sagawa et al., 2020) on balanced batches, with the log-weights as further variables."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

WEIGHTS = "group_log_weights"


@dataclasses.dataclass(frozen=True)
class WeightedLoss:
    """Of an example that ends with its group. A log-weight's gradient is minus its group's loss."""

    loss: Callable[..., jax.Array]

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        model = {name: value for name, value in variables.items() if name != WEIGHTS}
        loss, group, fixed = self.loss(model, example, key), example[-1], jax.lax.stop_gradient
        log_weights = variables[WEIGHTS]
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
