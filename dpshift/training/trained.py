"""A trained model and its predictions."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from dpshift import hardware
from dpshift.data import lazy
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.plan import Plan
from dpshift.training.network import Network, as_inputs

_PREDICT_VALUES = 2**17  # input values in one evaluation batch on a CPU


class Epoch(NamedTuple):
    """Diagnostics at the end of an epoch. No guarantee covers them."""

    step: int
    train_loss: float
    validation_loss: float | None


@dataclasses.dataclass(frozen=True)
class Trained:
    """A trained model. The guarantee covers `variables` and `checkpoints`, and not `history`.

    `diverged` says that the last step left NaN or infinity in the parameters. After early stopping
    `variables` may still be finite.
    """

    network: Network
    variables: dict[str, Any]
    plan: Plan
    history: tuple[Epoch, ...]
    checkpoints: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    diverged: bool = False

    def at(self, step: int) -> Self:
        """The model after one of `train`'s `checkpoint_steps`."""
        return dataclasses.replace(self, variables=self.checkpoints[step])

    @property
    def guarantee(self) -> Guarantee:
        """That of all planned steps, even after early stopping, since stopping reads data."""
        return self.plan.guarantee()

    def outputs(self, x: Any) -> np.ndarray:
        """The model's outputs (logits, for a classifier) for any number of rows."""
        return batched_outputs(self.network, self.variables, x)

    def predict(self, x: Any) -> np.ndarray:
        """The most likely class of each row. A single output is the logit of class 1."""
        logits = self.outputs(x)
        if logits.ndim == 1 or logits.shape[-1] == 1:
            return (logits.ravel() > 0).astype(int)
        return logits.argmax(axis=-1)


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: Network, variables: Any, x: jax.Array) -> jax.Array:
    return network.apply(variables, as_inputs(x))


def batched_outputs(network: Network, variables: Any, x: Any, *, models: int = 1) -> np.ndarray:
    """Pads the last batch, so that sets of all sizes share a few compiled functions."""
    x = lazy.as_rows(x)
    budget = _PREDICT_VALUES * (1 if hardware.is_cpu() else max(32 // models, 1))
    enough = next((rows for rows in (16, 128) if rows >= len(x)), 1024)
    size = min(max(budget // math.prod(x.shape[1:]), 1), enough)
    parts = []
    for start in range(0, max(len(x), 1), size):
        parts.append(_apply(network, variables, lazy.padded(x[start : start + size], size)))
        # Batches that wait their turn would pile up in memory.
        jax.block_until_ready(parts[-2:-1])
    return np.concatenate(parts)[: len(x)]
