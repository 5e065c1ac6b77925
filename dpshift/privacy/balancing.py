"""Balanced DP-SGD: each group's own rate and clip norm, from noisy counts and noisy errors.

At one epsilon, a unit's sampling rate times its clip norm is nearly fixed, so a small or hard group
cannot be given more weight than DP-SGD gives it. The others are given less. No group then exceeds
the plan's rate or clip norm, whatever the noise was, and so one public subsampled Gaussian bounds
the steps of every unit. docs/privacy.md has the argument.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dpshift.privacy import noise
from dpshift.privacy.clipping.summation import Total

BALANCE = 0.75  # the default exponent of the groups' weights
COUNT_SHARE = 0.05  # the default budget of the counts, as a share of the steps'
ERROR_SHARE = 0.1  # the default squared norm of a unit's errors, as a share of its gradient's
_FALSE_ALARM = 0.005  # the most likely that noise makes any empty group look inhabited
_GRID = 2.0**-24  # float64 adds multiples of this without rounding
# How far a log-weight moves for each unit of excess error: over a whole run, and in one epoch.
_RUN_STEP, _LONGEST_STEP = 30.0, 2.0
_LARGEST_LOG_WEIGHT = 2.0  # or a group that cannot be learnt would silence the others
_USUAL_GAP = 0.03  # a group whose error is known less well than this moves less


class GroupWeights(NamedTuple):
    """All that a run knows of its groups. It follows from noisy values alone.

    Attributes:
      counts: each group's noisy count. They are paid for once, so a resumed run keeps them.
      logs: each group's log-weight, which starts at 0 and follows its noisy errors.
    """

    counts: Any
    logs: Any


class GroupSetting(NamedTuple):
    """How one group took part in Balanced DP-SGD. The run's guarantee covers all of it.

    Attributes:
      noisy_count: its number of units, with noise. It may be negative.
      sampling_rate: the probability that one of them is in a batch.
      clip_norm: the most that one of them adds to the batch's gradient, in the last epoch.
    """

    noisy_count: float
    sampling_rate: float
    clip_norm: float


def exact_counts(groups: np.ndarray, owners: np.ndarray | None, num_groups: int) -> np.ndarray:
    """Counts each group's units. A person is in a group by the share of their rows there.

    A unit adds at most 1 to all the counts together, and so moves them by at most 1 in L2 norm.
    """
    shares = None if owners is None else np.floor(1 / (_GRID * np.bincount(owners)))[owners] * _GRID
    return np.bincount(groups, shares, num_groups).astype(float)


def noisy_counts(key: jax.Array, counts: np.ndarray, stddev: float) -> jax.Array:
    """The Gaussian mechanism on `exact_counts`, which float32 alone would round too coarsely."""
    high = counts.astype(np.float32)
    return _noisy(key, Total(high, (counts - high).astype(np.float32)), stddev)


_noisy = jax.jit(noise.noisy_total)


@jax.jit
def factors(
    counts: Any, stddev: Any, balance: Any, log_weights: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns what each group's rate, and its clip norm, is multiplied by: from 0 to 1.

    Their product starts as (smallest count / its count) ^ `balance`. Lower rates save time and
    lower clip norms add less sampling variance, so each takes half. `log_weights` then move the
    clip norms. A group that the noise hides is not taken as the smallest, or an empty one would
    silence all others.
    """
    deviations = -float(special.ndtri(_FALSE_ALARM / len(counts)))
    is_visible = counts > jnp.maximum(deviations * stddev, 0.5)
    smallest = jnp.min(jnp.where(is_visible, counts, jnp.inf))
    rates = jnp.minimum(jnp.where(counts > smallest, (smallest / counts) ** (balance / 2), 1), 1)
    clips = rates * jnp.exp(log_weights)
    largest = jnp.max(jnp.where(is_visible, clips, 0))
    return rates, jnp.where(clips < largest, jnp.minimum(clips / largest, 1), 1)


def tallies(losses: jax.Array, groups: jax.Array, num_groups: int) -> jax.Array:
    """Each row's error and 1 minus that, in its group's two of (rows, 2 * `num_groups`) places.

    The error is 1 - exp(-loss), which for cross-entropy is the chance given to the wrong classes.
    A row's entries have an L2 norm of at most 1, whatever its loss.
    """
    errors = jnp.clip(-jnp.expm1(-jnp.nan_to_num(losses.astype(jnp.float32), nan=jnp.inf)), 0, 1)
    is_own = jax.nn.one_hot(groups, num_groups, dtype=jnp.float32)
    return jnp.hstack([is_own * errors[:, None], is_own * (1 - errors)[:, None]])


def reweighted(
    log_weights: Sequence[float],
    noisy_tallies: np.ndarray,
    expected: np.ndarray,
    stddev: float,
    share_of_run: float,
) -> tuple[float, ...]:
    """Raises the log-weights of the groups that erred more than the rest, as GroupDRO does.

    It reads noisy values alone, and so costs no privacy.

    Args:
      log_weights: one for each group.
      noisy_tallies: an epoch's sum of `tallies`.
      expected: how many units of each group the epoch should have drawn, by the noisy counts.
      stddev: of the noise on each of `noisy_tallies`.
      share_of_run: the epoch's share of all the steps.
    """
    wrong, right = noisy_tallies.reshape(2, -1)
    expected = np.maximum(expected, 0)
    usual = np.clip(wrong.sum() / max(wrong.sum() + right.sum(), 1), 0, 1)
    # The excess error, shrunk by how much of it would be noise over a whole run.
    doubt = share_of_run * (stddev / _USUAL_GAP) ** 2
    excess = (wrong - usual * (wrong + right)) * expected / np.maximum(expected**2 + doubt, 1e-12)
    moved = np.add(log_weights, min(_RUN_STEP * share_of_run, _LONGEST_STEP) * excess)
    return tuple(np.nan_to_num(moved).clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT).tolist())
