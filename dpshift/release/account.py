"""What a DP-SGD release spent, the statement that says so, and the check of a stored statement."""

import dataclasses
import re
from typing import Any, NamedTuple, Self

from dpshift import checks
from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.balancing import GroupSetting
from dpshift.privacy.guarantee import Guarantee, rounded_up
from dpshift.privacy.plan import Plan
from dpshift.privacy.search import RANDOM_STOPPING, Search
from dpshift.release.tables import profile

MOST_CANDIDATES = 100
# The most that a table's profile takes of epsilon: as a rule, and for a small table.
_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE = 0.05, 0.15
_PROFILE_DELTA_SHARE = 0.1
# How far a stored epsilon may lie below the one that is accounted again. Two versions of the
# accountant round and discretise differently, by far less than this factor.
_TOLERANCE = 1.02
_STATED_EPSILON = re.compile(r"epsilon = ([\d.,e+-]+)")
_SECRET_LENGTH = (
    "Random stopping: the guarantee needs the search's length to stay secret, so publish neither "
    "its running time nor its progress."
)
_TERMS = (
    "Neighbours: one unit is blanked and contributes nothing. Replacing one costs more.",
    "Public: the number of units, the inputs' shape, type and column names, the classes, the model "
    "with its starting values, and every setting. None may have been chosen from these rows.",
    "Not covered: other runs on the same people, anything done to the rows beforehand, "
    "checkpoints, running time, refusals of malformed input, test figures, and the rows given to "
    "predict.",
)
CHACHA, THREEFRY = "ChaCha20", "Threefry"
_GENERATORS = {
    CHACHA: (
        "Generator: batches and noise come from ChaCha20, under a 256-bit key from the operating "
        "system that is stored nowhere.",
        "Arithmetic: the noise pays for the rounding of sums, and every noisy value is rounded so "
        "that its low bits show nothing. dpshift's privacy model says what is proved of this.",
    ),
    # For model files that name no generator, and runs resumed from a checkpoint of version 1.
    THREEFRY: (
        "Generator: batches and noise come from JAX's Threefry, under a 64-bit key from the "
        "operating system that is stored nowhere. It is not cryptographic: whoever can break it, "
        "or try 2^64 keys, can remove the noise.",
        "Arithmetic: the noise and the sums are floating-point, and the analysis assumes real "
        "numbers, so attacks on the low bits are not ruled out.",
    ),
}


class Candidate(NamedTuple):
    """The hyperparameters of one run. `learning_rate` is None if the optimiser has its own."""

    plan: Plan
    learning_rate: float | None


@dataclasses.dataclass(frozen=True)
class Selection:
    """How a search chose its winner. The other trials' scores and their number stay secret.

    Attributes:
      held_out: the number of units that scored the trials.
      mu: the Gaussian-DP budget of each score.
      score: the name of what was maximised.
      noisy_score: the winner's.
    """

    held_out: int
    mu: float
    score: str
    noisy_score: float

    def __post_init__(self) -> None:
        checks.integer("held_out", self.held_out, at_least=1)
        checks.number("mu", self.mu, above=0)
        checks.number("noisy_score", self.noisy_score)


@dataclasses.dataclass(frozen=True)
class Account:
    """The privacy of one DP-SGD run, or of a search among several.

    Attributes:
      candidates: all that the search could have chosen; just one without a search.
      winner: the index of the candidate that was released.
      selection: how it was chosen; None without a search.
      guarantee: covers every trial and the choice among them.
      run_guarantee: the winner's, had it been the only run.
      generator: the random generator of the batches and the noise, `CHACHA` or `THREEFRY`.
      groups: in Balanced DP-SGD, each group's name and how it took part in the winner's run.
    """

    candidates: tuple[Candidate, ...]
    winner: int
    selection: Selection | None
    guarantee: Guarantee
    run_guarantee: Guarantee
    generator: str
    groups: tuple[tuple[str, GroupSetting], ...] = ()

    @classmethod
    def of(
        cls,
        candidates: list[Candidate],
        winner: int,
        selection: Selection | None,
        generator: str,
        groups: tuple[tuple[str, GroupSetting], ...] = (),
    ) -> Self:
        """Computes both guarantees from the candidates' plans."""
        run = candidates[winner].plan.guarantee()
        plans = tuple(candidate.plan for candidate in candidates)
        whole = run if len(plans) == 1 else Search(plans).guarantee
        return cls(tuple(candidates), winner, selection, whole, run, generator, groups)

    @property
    def lines(self) -> list[str]:
        """The privacy statement."""
        plan, rate = self.candidates[self.winner]
        units = "persons" if plan.unit else "rows"
        kind, most = ("Balanced DP-SGD", "at most ") if self.groups else ("DP-SGD", "")
        run = (
            f"Plan: {kind} on {plan.num_examples:,} {units}, for {plan.steps:,} steps on Poisson "
            f"batches of expected size {most}{plan.batch_size:g}, with clip norm "
            f"{most}{plan.clip_norm:.4g}"
            f"{f', learning rate {rate:g}' if rate else ''} and noise multiplier "
            f"{plan.noise_multiplier:.4g}."
        )
        probe = (
            f"Probe: the guarantee covers noisy counts of the sizes of losses and gradients (mu "
            f"{plan.spent_mu:g}), which set the learning rate and any default clip norm."
        )
        terms = [probe] if plan.spent_mu else []
        terms += [*self._group_lines(plan, units), *_TERMS, *_GENERATORS[self.generator]]
        if not (chosen := self.selection):
            return [f"Guarantee: {self.guarantee}", run, *terms]
        return [
            f"Whole search: {self.guarantee}",
            f"This run: {self.run_guarantee}",
            "Quote the whole search. This run's figure would hold only if nothing else had been "
            "tried.",
            run,
            f"Search: {len(self.candidates)} candidates, scored on {chosen.held_out:,} further "
            f"{units} with Gaussian noise (mu {chosen.mu:.4g} a score). The winner's noisy "
            f"{chosen.score} is {chosen.noisy_score:.3f}.",
            *[_SECRET_LENGTH] * (RANDOM_STOPPING in self.guarantee.accountant),
            *terms,
        ]

    def _group_lines(self, plan: Plan, units: str) -> list[str]:
        """What a run's budget paid for, and what it found out about each group."""
        if not plan.count_stddev:
            return []
        counts = plan.count_share / (1 + plan.count_share)
        errors = (1 - counts) * plan.error_share / (1 + plan.error_share)
        return [
            f"Groups: their list is public, and each row's group is private. Of a run's budget, "
            f"about {counts:.0%} paid for their counts (Gaussian noise of deviation "
            f"{plan.count_stddev:.4g}, mu {1 / plan.count_stddev:.4g}), "
            f"{errors:.0%} for their errors, and the rest for gradients.",
            *(
                f"  {name}: noisy count {group.noisy_count:,.0f} {units}, sampling rate "
                f"{group.sampling_rate:.3g}, last clip norm {group.clip_norm:.3g}"
                for name, group in self.groups
            ),
        ]

    def as_record(self) -> dict[str, Any]:
        """Returns the account as JSON values for a model file."""
        return {
            "statement": self.lines,
            "guarantee": self.guarantee.as_record(),
            "run_guarantee": self.run_guarantee.as_record(),
            "candidates": [
                {"plan": plan.as_record(), "learning_rate": rate} for plan, rate in self.candidates
            ],
            "winner": self.winner,
            "generator": self.generator,
            "selection": self.selection and dataclasses.asdict(self.selection),
            "groups": [{"name": name, **group._asdict()} for name, group in self.groups],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Accounts for the stored plans again, and refuses a record that states a lower epsilon."""
        count = checks.integer(
            "candidates", len(record["candidates"]), at_most=MOST_CANDIDATES, at_least=1
        )
        winner = checks.integer("winner", record["winner"], at_least=0, at_most=count - 1)
        candidates = [_candidate(**stored) for stored in record["candidates"]]
        selection = record["selection"] and Selection(**record["selection"])
        if (selection is None) != (count == 1):
            raise ValueError("its selection does not match its candidates")
        generator = checks.one_of("generator", record.get("generator", THREEFRY), _GENERATORS)
        groups = tuple(_group(**stored) for stored in record.get("groups", ()))  # from version 3
        if any(plan.num_groups != len(groups) for plan, _ in candidates):
            raise ValueError("its groups do not match its plans")
        found = cls.of(candidates, winner, selection, generator, groups)
        printed = _STATED_EPSILON.findall("\n".join(record["statement"]))
        _check_epsilon(float(printed[0].replace(",", "")), found.guarantee)
        return dataclasses.replace(
            found,
            guarantee=_confirmed(Guarantee(**record["guarantee"]), found.guarantee),
            run_guarantee=_confirmed(Guarantee(**record["run_guarantee"]), found.run_guarantee),
        )


def _candidate(plan: dict[str, Any], learning_rate: float | None) -> Candidate:
    return Candidate(Plan(**plan), learning_rate and checks.number("learning_rate", learning_rate))


def _group(name: str, **numbers: float) -> tuple[str, GroupSetting]:
    return str(name), GroupSetting(**{key: checks.number(key, n) for key, n in numbers.items()})


def _check_epsilon(stated: float, found: Guarantee) -> None:
    if not stated * _TOLERANCE >= found.epsilon:
        raise ValueError(f"it states epsilon {stated:.4g}, but its plan gives {found.epsilon:.4g}")


def _confirmed(stated: Guarantee, found: Guarantee) -> Guarantee:
    """Checks `stated`, and returns the weaker one, so the tolerance cannot lower what is quoted."""
    if (stated.delta, stated.unit, stated.relation) != (found.delta, found.unit, found.relation):
        raise ValueError("its guarantee and its plan differ in delta, unit or relation")
    _check_epsilon(stated.epsilon, found)
    return stated if stated.epsilon >= found.epsilon else found


@dataclasses.dataclass(frozen=True)
class ProfileBudget:
    """The part of a release's budget that pays for the profile of a table.

    It is added to DP-SGD's epsilon and delta. That basic composition holds under any accountant.
    """

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        checks.number("the profile's epsilon", self.epsilon, above=0)
        checks.number("the profile's delta", self.delta, above=0, below=1)

    @classmethod
    def of(cls, unit_count: int, column_count: int, epsilon: float, delta: float) -> Self | None:
        """Sets a part of the whole budget aside. None if the table is too small for a profile."""
        delta *= _PROFILE_DELTA_SHARE
        shares = (_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE)
        usual, most = (gaussian_mu(share * epsilon, delta) for share in shares)
        mu = profile.mu_to_spend(unit_count, column_count, usual=usual, most=most)
        return cls(gaussian_epsilon(mu, delta), delta) if mu else None

    @property
    def mu(self) -> float:
        """The same budget in Gaussian DP."""
        return gaussian_mu(self.epsilon, self.delta)

    def added_to(self, training: Guarantee) -> Guarantee:
        """Returns the guarantee of the training and the profile together."""
        return dataclasses.replace(
            training,
            epsilon=training.epsilon + self.epsilon,
            delta=training.delta + self.delta,
            accountant=f"{training.accountant}, plus Gaussian DP",
        )

    def __str__(self) -> str:
        return (
            f"Profile: of the guarantee, epsilon {rounded_up(self.epsilon, 3)} and delta "
            f"{self.delta:g} paid for noisy counts of {profile.PURPOSE}."
        )
