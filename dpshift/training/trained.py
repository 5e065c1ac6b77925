"""The result of training: a model with its history, its guarantee and its predictions."""

import dataclasses
import enum
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from dpshift import hardware
from dpshift.data import indexed, lazy
from dpshift.privacy.balancing import GroupSetting
from dpshift.privacy.clipping import count_rows
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.plan import Plan
from dpshift.training.network import Network, as_inputs, check_predicts_logits, with_values

_PREDICT_VALUES = 2**17  # input values in one evaluation batch on a CPU
_TOKEN_VALUES = 32  # what a token number counts as there, since it becomes a whole vector
_CLEAR = 5  # a noisy count is believed once it is this many deviations above zero


class Epoch(NamedTuple):
    """Diagnostics at the end of an epoch. No guarantee covers the losses.

    Attributes:
      step: the steps taken by then.
      train_loss: the mean over the rows that the epoch drew.
      validation_loss: the mean over the validation rows; None without them.
      noisy_dropped: how many drawn units had no finite gradient, as in `StepInfo`.
    """

    step: int
    train_loss: float
    validation_loss: float | None
    noisy_dropped: float = 0.0


class Keys(enum.Enum):
    """What drew a run's batches and noise, and why that voids its guarantee, if it does."""

    SECRET = ""
    SEEDED = "a step used a seeded key, and a seed can be found; train with dpshift.secret_key()"
    UNKNOWN = "it was saved by an earlier dpshift, so whether its keys were secret is unknown"


@dataclasses.dataclass(frozen=True)
class Trained:
    """What `train` returns. The guarantee covers all but `history`, which a pickle leaves out.

    Attributes:
      network: the model's structure.
      variables: its values; `variables["params"]` are the trained ones.
      plan: the run's sampling, clipping and noise.
      history: one `Epoch` of losses for each epoch.
      checkpoints: the variables after each of `checkpoint_steps`, by that number.
      diverged: whether the last step left NaN or infinity in the parameters. After early stopping
        `variables` may still be finite.
      dropped: about what share of the drawn units had no finite gradient; 0 if noise hides it.
      keys: whether every step had a secret key, which the guarantee needs.
      has_validation: whether validation rows were read, which the guarantee does not cover.
      groups: for a plan with `num_groups`, each one's `noisy_count`, `sampling_rate` and
        `clip_norm`.

    >>> import dpshift, jax, numpy as np, optax
    >>> x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
    >>> y = (x[:, 0] > 0).astype(int)
    >>> plan = dpshift.Plan(
    ...     num_examples=400, batch_size=400, steps=20, noise_multiplier=8.0, clip_norm=1.0
    ... )
    >>> model, key = dpshift.models.LogisticRegression(2), dpshift.secret_key()
    >>> trained = dpshift.train(key, model, (x, y), plan=plan, optimizer=optax.sgd(2.0))
    >>> trained.outputs(x).shape, trained.predict(x).shape
    ((400, 2), (400,))
    >>> round(trained.guarantee.epsilon, 1), trained.diverged
    (2.3, False)
    """

    network: Network
    variables: dict[str, Any]
    plan: Plan
    history: tuple[Epoch, ...] = dataclasses.field(repr=False)
    checkpoints: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    diverged: bool = False
    dropped: float = 0.0
    keys: Keys = Keys.UNKNOWN
    has_validation: bool = False
    groups: tuple[GroupSetting, ...] = ()

    def at(self, step: int) -> Self:
        """Returns the model as it was after `step` steps, one of `train`'s `checkpoint_steps`."""
        return dataclasses.replace(self, variables=self.checkpoints[step])

    @property
    def guarantee(self) -> Guarantee:
        """The privacy guarantee. Its epsilon is infinite unless every step had a secret key.

        It is that of all planned steps even after early stopping, since stopping reads data.
        """
        guarantee = self.plan.guarantee()
        if math.isinf(guarantee.epsilon):
            return guarantee
        if self.keys is not Keys.SECRET:
            return guarantee.voided(self.keys.value)
        if self.has_validation:
            return dataclasses.replace(guarantee, note="the validation rows are not covered")
        return guarantee

    def warn_if_dropped(self) -> None:
        """Warns the user of `train` if a noticeable share of the gradients was not finite."""
        if self.dropped:
            warnings.warn(
                f"about {100 * self.dropped:.2g}% of the examples had NaN or infinite gradients "
                "and were left out; check the model and the loss",
                stacklevel=3,
            )

    def outputs(self, x: Any) -> Any:
        """Returns the outputs (logits, for a classifier) for inputs `x` of any number of rows."""
        return batched_outputs(self.network, self.variables, x)

    def predict(self, x: Any) -> Any:
        """Returns the most likely class of each row of `x`. A single logit is that of class 1."""
        check_predicts_logits(self.network)
        return jax.tree.map(_likeliest, self.outputs(x))

    def load_into(self, model: Any) -> Any:
        """Returns `model` with the trained values, to use without dpshift.

        An NNX or Keras model is changed in place. An Equinox model is copied, and a linen model or
        a function is bound to the values.
        """
        return with_values(model, self.variables)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"history": ()}


def dropped_share(plan: Plan, history: Sequence[Epoch], groups: Sequence[GroupSetting]) -> float:
    """The share of drawn units that had no finite gradient, or 0 if the noise could explain it.

    It reads noisy counts alone, so that no one row decides whether there is a warning.
    """
    steps, count = history[-1].step, sum(epoch.noisy_dropped for epoch in history)
    stddev = plan.noise_stddev / plan.clip_norm if groups else plan.noise_multiplier
    if not count > _CLEAR * stddev * math.sqrt(steps):
        return 0.0
    # A unit is counted by its group's share of the clip norm.
    weighted = sum(g.noisy_count * g.sampling_rate * g.clip_norm / plan.clip_norm for g in groups)
    return min(count / (steps * (weighted if weighted > 0 else plan.batch_size)), 1.0)


def _likeliest(logits: np.ndarray) -> np.ndarray:
    if logits.ndim == 1 or logits.shape[-1] == 1:
        return (logits.ravel() > 0).astype(int)
    return logits.argmax(axis=-1)


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: Network, variables: Any, x: Any) -> Any:
    return network.of_each(variables, as_inputs(x))


def batched_outputs(network: Network, variables: Any, x: Any) -> Any:
    """The outputs for any number of rows, as NumPy arrays."""
    return in_batches(functools.partial(_apply, network, variables), indexed.as_tree("inputs", x))


def in_batches(f: Callable[[Any], Any], rows: Any, *, models: int = 1) -> Any:
    """Applies `f` to a pytree of rows, a batch at a time. `models` is how many a row goes through.

    The last batch is padded, so that sets of all sizes share a few compiled functions.
    """

    def values(x: Any) -> int:
        is_tokens = x.ndim > 1 and x.dtype.kind in "iu" and x.dtype != np.uint8
        return math.prod(x.shape[1:]) * (_TOKEN_VALUES if is_tokens else 1)

    rows, count = jax.tree.map(lazy.as_rows, rows), count_rows(rows, "the inputs")
    budget = _PREDICT_VALUES * (1 if hardware.is_cpu() else max(32 // models, 1))
    enough = next((size for size in (16, 128) if size >= count), 1024)
    size = min(max(budget // max(map(values, jax.tree.leaves(rows))), 1), enough)
    parts = []
    for start in range(0, max(count, 1), size):
        batch = lazy.read(rows, slice(start, start + size))
        parts.append(f(jax.tree.map(lambda x: lazy.padded(x, size), batch)))
        # Batches that wait their turn would pile up in memory.
        jax.block_until_ready(parts[-2:-1])
    return jax.tree.map(lambda *outputs: np.concatenate(outputs)[:count], *parts)
