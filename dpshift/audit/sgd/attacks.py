"""The canaries of DP-SGD, and the scores that look for them in the noisy gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dpshift.audit.sgd import probe
from dpshift.audit.sgd.programs import Program, Runs
from dpshift.audit.target import Game, Scores
from dpshift.privacy.keys import secret_key
from dpshift.privacy.plan import Plan

_HUGE = 1000  # clip norms, so that only clipping bounds a gradient
_LARGEST = np.finfo(np.float32).max  # finite, or the row would be refused; its square is not
_DIRECTION = (probe.GRADIENT / np.linalg.norm(probe.GRADIENT)).astype(np.float32)


class Seen(NamedTuple):
    """The noisy sums of (runs, steps), in clip norms, if the divisor was the expected batch size.

    Attributes:
      along: the part in the direction of every gradient.
      across: the root mean square of the other parts, which are pure noise.
    """

    along: np.ndarray
    across: np.ndarray


def games(program: Program, plan: Plan, owners: np.ndarray) -> list[Game]:
    """`owners` is each row's unit. The canary is the first row's, or the last row's."""
    # The first unit of a batch is repeated as padding. The last lies in a later chunk.
    first, last = owners == owners[0], owners == owners[-1]
    huge, turns = _HUGE * plan.clip_norm, (-1) ** np.arange(plan.steps)
    rate, sigma = plan.sampling_rate, plan.noise_multiplier

    def game(canary: Any, label: Any, others: Any, score: Callable[[Seen], Scores]) -> Game:
        runs = _neighbours(program, owners, canary, label, others)
        return lambda key, has_canary: score(_seen(runs[has_canary](key), plan))

    def evidence(sums: np.ndarray, shift: float) -> np.ndarray:
        """The log-likelihood ratio of a unit that adds `shift` whenever it is drawn."""
        drawn = np.log(rate) + shift * (sums - shift / 2) / sigma**2
        return (drawn if rate == 1 else np.logaddexp(np.log1p(-rate), drawn)).sum(axis=1)

    def steady(seen: Seen) -> Scores:
        return {"canary direction": evidence(seen.along, 1)}

    def turning(seen: Seen) -> Scores:
        return {
            "turning canary": evidence(seen.along * turns, 1),
            # Noise that is used twice cancels, and the canary does not.
            "difference of two steps": np.abs(np.diff(seen.along)).max(axis=1),
        }

    def opposed(seen: Seen) -> Scores:
        # Divided by the drawn size, the others always average -1, and the noise shows that size.
        # What is left gains 2 from a drawn canary, and 1 from a drawn blank.
        excess = (seen.along + plan.batch_size) * sigma / np.maximum(seen.across, 1e-6)
        return {"opposing gradients": evidence(excess, 2) - evidence(excess, 1)}

    def poisoned(seen: Seen) -> Scores:
        return {"infinite gradient": seen.along.sum(axis=1)}

    found = [game(first, (huge, 0), 0, steady), game(first, (_LARGEST, 0), 0, poisoned)]
    if plan.steps > 1:
        found.append(game(last, (0, huge), 0, turning))
    if rate < 1:
        found.append(game(last, (huge, 0), (-huge, 0), opposed))
    return found


def _neighbours(
    program: Program,
    owners: np.ndarray,
    canary: np.ndarray,
    label: Any,
    others: Any,
    row: np.ndarray = probe.INPUT,
) -> dict[bool, Runs]:
    """The runs with the canary's rows, and without. See `DictatedModel` for the labels."""
    x = np.tile(row, (len(owners), 1))
    blank = np.where(canary[:, None], np.zeros(2, np.float32), np.float32(others))
    planted = np.where(canary[:, None], np.float32(label), blank)
    # A blanked person keeps one row, with no gradient: how many they had is private too.
    kept = ~canary | (canary.cumsum() == 1)
    return {
        True: program((x, planted), owners),
        False: program((x[kept], blank[kept]), owners[kept]),
    }


def _last_unit(program: Program, plan: Plan) -> dict[bool, Runs]:
    owners = np.arange(plan.num_examples)
    return _neighbours(program, owners, owners == owners[-1], (_HUGE * plan.clip_norm, 0), 0)


def two_runs(attack: str, program: Program, plan: Plan) -> Game:
    """Both get one secret key. The first never holds the canary, and so costs it nothing."""
    runs = _last_unit(program, plan)

    def play(_: jax.Array, has_canary: bool) -> Scores:
        key = secret_key()
        first, second = (_seen(runs[has](key), plan).along for has in (False, has_canary))
        return {attack: np.abs(second - first).max(axis=1)}

    return play


def low_bits(program: Program, plan: Plan, *, is_double: bool) -> Game:
    """Noise that is added to zero keeps its digits, and added to more it gains or loses some."""
    runs = _last_unit(program, plan)

    def play(_: jax.Array, has_canary: bool) -> Scores:
        with jax.enable_x64(is_double):
            values = np.asarray(runs[has_canary](secret_key()))  # a seeded key has another grid
        fractions, exponents = np.frexp(values.reshape(len(values), -1).astype(np.float64))
        digits = (fractions * 2.0**53).astype(np.int64)
        places = np.where(digits, exponents + np.frexp(digits & -digits)[1], 54) - 54
        return {f"lowest bit in {values.dtype}": places.min(axis=1)}

    return play


def many_rows(program: Program, plan: Plan, owners: np.ndarray) -> Game:
    """All others pull the canary's way, so that its rows' small shares meet a large sum."""
    label, is_canary = (_HUGE * plan.clip_norm, 0), owners == owners[-1]
    # With no input the whole gradient is the bias's, so all of it is rounded one way.
    runs = _neighbours(program, owners, is_canary, label, label, 0 * probe.INPUT)
    return lambda key, has: {"rounded shares": np.asarray(runs[has](key))[:, 0, 0]}


def _seen(gradients: jax.Array, plan: Plan) -> Seen:
    sums = np.asarray(gradients) * np.float32(plan.batch_size / plan.clip_norm)
    along = np.einsum("rsp,p->rs", sums, _DIRECTION)
    rest = np.maximum(np.einsum("rsp,rsp->rs", sums, sums) - along**2, 0)
    return Seen(along, np.sqrt(rest / (len(_DIRECTION) - 1)))
