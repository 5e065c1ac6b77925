"""The pytrees of a run, and of a stack: several runs that train side by side under `vmap`."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.privacy import sampling
from dpshift.privacy.balancing import GroupWeights
from dpshift.privacy.plan import Plan
from dpshift.training.objective import Frozen


class TrainState(NamedTuple):
    """All that a run carries from step to step. The plan's guarantee covers all but `totals`.

    Attributes:
      params: the model's parameters, frozen ones included.
      opt_state: the optimiser's state.
      step: how many steps have been taken.
      nonce: random bits from `PrivateStep.init`, which keep runs under one secret key apart.
      average: the moving average of the parameters, if `train` keeps one.
      best: the variables of the best epoch so far, if `train` may stop early.
      totals: this epoch's sums of losses, drawn rows and `noisy_dropped`, for the history of
        `train`, and then of any groups' noisy errors. `PrivateStep` leaves the last three as None.
    """

    params: Any
    opt_state: optax.OptState
    step: jax.Array
    nonce: Any = None
    average: Any = None
    best: Any = None
    totals: Any = None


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


class GroupNumbers(NamedTuple):
    """The further numbers of a run of Balanced DP-SGD.

    Attributes:
      counts: each group's noisy count.
      clip_shares: each group's share of the clip norm, in this epoch.
      error_norm: the most that one unit adds to the sums of the groups' errors.
    """

    counts: Any
    clip_shares: Any
    error_norm: Any


class Hyperparameters(NamedTuple):
    """The numbers of a run. They are traced, so runs that differ in them share a compiled step.

    Attributes:
      stream: a hash of the plan, which is mixed into the key. A sweep that reuses one key would
        otherwise draw the same noise at two scales.
      rates: the chance with which each group's units are drawn.
      clip_norm: the bound on one unit's gradient.
      stddev: of the noise on the sum of the clipped gradients.
      batch_size: the expected number of units in a batch, by which that sum is divided.
      stop: a step changes nothing once the run has taken this many.
      settings: the arguments of the optimiser, such as its learning rate.
      groups: what Balanced DP-SGD adds to these; otherwise None.
    """

    stream: Any
    rates: sampling.Rates
    clip_norm: Any
    stddev: Any
    batch_size: Any
    stop: Any
    settings: Mapping[str, Any]
    groups: GroupNumbers | None = None

    @classmethod
    def of(cls, plan: Plan, frozen: Frozen, /, **settings: Any) -> Self:
        """Reads them from the plan that the accountant reads, so that the two cannot disagree."""
        rates = plan.sampler_rates()
        hashed: list[Any] = [plan.batch_size, plan.noise_multiplier, plan.clip_norm, frozen.flags]
        hashed += [*plan.group_sizes, *filter(None, [plan.unit, len(rates.counts)])]
        if plan.num_groups:
            hashed += [plan.num_groups, plan.balance, plan.count_stddev, plan.error_share]
        stream = np.uint32(zlib.crc32(repr(tuple(hashed)).encode()))
        numbers = (plan.clip_norm, plan.noise_stddev, plan.batch_size, plan.steps)
        return cls(stream, rates, *numbers, settings)

    def balanced(self, plan: Plan, weights: GroupWeights) -> Self:
        """With the rate and the clip norm that these weights give each group."""
        rates, clips = plan.group_factors(weights)
        counts, error_norm = jnp.asarray(weights.counts, jnp.float32), jnp.float32(plan.error_norm)
        groups = GroupNumbers(counts, clips, error_norm)
        return self._replace(rates=plan.sampler_rates().thinned(rates), groups=groups)


class Stack(NamedTuple):
    """The key, state and hyperparameters of several runs, each run in a slot of the leading axis.

    A stack of one run has no such axis, and so needs no `vmap`.
    """

    key: jax.Array
    state: TrainState
    hyper: Hyperparameters

    @property
    def width(self) -> int:
        """The number of slots."""
        return self.state.step.size


def put(stack: Stack | None, slot: int, run: Stack, width: int) -> Stack:
    """`stack` with one run in that slot, in the same memory. The first run fills every slot."""
    if width == 1:
        return run
    return _repeat(run, width) if stack is None else _put(stack, slot, run)


def take(tree: Any, slots: int | np.ndarray, width: int) -> Any:
    """One slot's part of any values of a stack, or the parts of an array of slots."""
    return _take(tree, slots) if width > 1 else tree


def where(condition: jax.Array, new: Any, old: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


@functools.partial(jax.jit, static_argnums=1)
def _repeat(run: Stack, width: int) -> Stack:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), run)


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: Stack, slot: int, run: Stack) -> Stack:
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, slot, 0), stack, run)


@jax.jit
def _take(tree: Any, slots: Any) -> Any:
    return jax.tree.map(lambda x: x[slots], tree)
