import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from dpshift.privacy import sampling
from dpshift.privacy.plan import Plan
from dpshift.training.objective import Frozen


class TrainState(NamedTuple):
    """What a run carries from step to step. The plan's guarantee covers all of it.

    Attributes:
      nonce: random bits from `PrivateStep.init`, which keep runs under one secret key apart.
    """

    params: Any
    opt_state: optax.OptState
    step: jax.Array
    nonce: Any = None


class StepInfo(NamedTuple):
    """Diagnostics of one step. All but the last carry no noise: no guarantee covers them.

    Attributes:
      loss: the mean over the drawn examples; 0 for an empty draw.
      aux: the mean of the loss's aux output likewise; None without `has_aux`.
      batch_size: how many rows were drawn.
      dropped: how many of them contributed zero because their gradient was not finite.
      noisy_dropped: the same in units, with noise of deviation sigma. The guarantee covers it.
    """

    loss: jax.Array
    aux: Any
    batch_size: jax.Array
    dropped: jax.Array
    noisy_dropped: jax.Array


class Hyperparameters(NamedTuple):
    """The values in which runs of one compiled program may differ.

    Attributes:
      stream: keeps a sweep that reuses its key from drawing the same noise at two scales.
      until: the run stands still once it has taken this many steps.
      settings: the arguments of its optimiser.
    """

    key: jax.Array
    stream: Any
    rates: sampling.Rates
    clip_norm: Any
    stddev: Any
    batch_size: Any
    until: Any
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, key: jax.Array, plan: Plan, frozen: Frozen, /, **settings: Any) -> Self:
        rates = plan.sampler_rates()
        named: tuple[Any, ...] = (
            plan.batch_size,
            plan.noise_multiplier,
            plan.clip_norm,
            frozen.flags,
        )
        named += (*plan.group_sizes, *filter(None, [plan.unit, len(rates.counts)]))
        stream = np.uint32(zlib.crc32(repr(named).encode()))
        numbers = (plan.clip_norm, plan.noise_stddev, plan.batch_size, plan.steps)
        return cls(key, stream, rates, *numbers, settings)
