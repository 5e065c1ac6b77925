"""What a release spent, and the statement that says so."""

import dataclasses
import re
from typing import Any, NamedTuple, Self

from dpshift import checks
from dpshift.privacy import guarantee, keys
from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.plan import Plan
from dpshift.privacy.search import RANDOM_STOPPING, Search
from dpshift.release.inputs import InputSpec
from dpshift.release.tables import profile
from dpshift.release.tables.labelled import TrainingTable
from dpshift.release.tables.profile import Profile


class Candidate(NamedTuple):
    """`learning_rate` is None where the user's optimiser came with its own."""

    plan: Plan
    learning_rate: float | None


MOST_CANDIDATES = 100


# Accountants of two versions round and discretise differently, by far less than this.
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
    # Of files that name no generator, and of runs that began before there was another.
    THREEFRY: (
        "Generator: batches and noise come from JAX's Threefry, under a 64-bit key from the "
        "operating system that is stored nowhere. It is not cryptographic: whoever can break it, "
        "or try 2^64 keys, can remove the noise.",
        "Arithmetic: the noise and the sums are floating-point, and the analysis assumes real "
        "numbers, so attacks on the low bits are not ruled out.",
    ),
}


@dataclasses.dataclass(frozen=True)
class Selection:
    """How a search chose. Of its trials, only the winner's noisy score is here.

    Attributes:
      held_out: the number of units that scored the trials.
      mu: the Gaussian-DP budget of each score.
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
    """`guarantee` covers everything. `run_guarantee` is the winner's, had it been the only run."""

    candidates: tuple[Candidate, ...]
    winner: int
    selection: Selection | None
    guarantee: Guarantee
    run_guarantee: Guarantee
    generator: str

    @classmethod
    def of(
        cls, candidates: list[Candidate], winner: int, selection: Selection | None, generator: str
    ) -> Self:
        run = candidates[winner].plan.guarantee()
        plans = tuple(candidate.plan for candidate in candidates)
        whole = run if len(plans) == 1 else Search(plans).guarantee
        return cls(tuple(candidates), winner, selection, whole, run, generator)

    @property
    def lines(self) -> list[str]:
        plan, rate = self.candidates[self.winner]
        units = "persons" if plan.unit else "rows"
        run = (
            f"Plan: DP-SGD on {plan.num_examples:,} {units}, for {plan.steps:,} steps on Poisson "
            f"batches of expected size {plan.batch_size:g}, with clip norm {plan.clip_norm:.4g}"
            f"{f', learning rate {rate:g}' if rate else ''} and noise multiplier "
            f"{plan.noise_multiplier:.4g}."
        )
        if not (chosen := self.selection):
            return [f"Guarantee: {self.guarantee}", run, *_TERMS, *_GENERATORS[self.generator]]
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
            *_TERMS,
            *_GENERATORS[self.generator],
        ]

    def as_record(self) -> dict[str, Any]:
        return {
            "statement": self.lines,
            "guarantee": self.guarantee.as_record(),
            "run_guarantee": self.run_guarantee.as_record(),
            "candidates": [
                {"plan": dataclasses.asdict(plan), "learning_rate": rate}
                for plan, rate in self.candidates
            ],
            "winner": self.winner,
            "generator": self.generator,
            "selection": self.selection and dataclasses.asdict(self.selection),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Accounts for the stored plans again, and refuses a record that claims more."""
        count = checks.integer(
            "candidates", len(record["candidates"]), at_most=MOST_CANDIDATES, at_least=1
        )
        winner = checks.integer("winner", record["winner"], at_least=0, at_most=count - 1)
        candidates = [_candidate(**stored) for stored in record["candidates"]]
        selection = record["selection"] and Selection(**record["selection"])
        if (selection is None) != (count == 1):
            raise ValueError("its selection does not match its candidates")
        generator = checks.one_of("generator", record.get("generator", THREEFRY), _GENERATORS)
        found = cls.of(candidates, winner, selection, generator)
        printed = _STATED_EPSILON.findall("\n".join(record["statement"]))
        _check_epsilon(float(printed[0].replace(",", "")), found.guarantee)
        return dataclasses.replace(
            found,
            guarantee=_confirmed(Guarantee(**record["guarantee"]), found.guarantee),
            run_guarantee=_confirmed(Guarantee(**record["run_guarantee"]), found.run_guarantee),
        )


def _candidate(plan: dict[str, Any], learning_rate: float | None) -> Candidate:
    return Candidate(Plan(**plan), learning_rate and checks.number("learning_rate", learning_rate))


def _check_epsilon(stated: float, found: Guarantee) -> None:
    if not stated * _TOLERANCE >= found.epsilon:
        raise ValueError(f"it states epsilon {stated:.4g}, but its plan gives {found.epsilon:.4g}")


def _confirmed(stated: Guarantee, found: Guarantee) -> Guarantee:
    """The weaker of the two, so that the tolerance cannot lower what is quoted."""
    if (stated.delta, stated.unit, stated.relation) != (found.delta, found.unit, found.relation):
        raise ValueError("its guarantee and its plan differ in delta, unit or relation")
    _check_epsilon(stated.epsilon, found)
    return stated if stated.epsilon >= found.epsilon else found


_LITTLE_SHARE, _MUCH_SHARE, _DELTA_SHARE = 0.05, 0.15, 0.1


@dataclasses.dataclass(frozen=True)
class ProfileBudget:
    """It is added to the training's epsilon and delta, which holds under any accountant."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        checks.number("the profile's epsilon", self.epsilon, above=0)
        checks.number("the profile's delta", self.delta, above=0, below=1)

    @classmethod
    def of(cls, data: TrainingTable, epsilon: float, delta: float) -> Self | None:
        """Out of a whole budget, by public numbers alone. None if the table is too small."""
        delta *= _DELTA_SHARE
        little, much = (gaussian_mu(s * epsilon, delta) for s in (_LITTLE_SHARE, _MUCH_SHARE))
        mu = profile.mu_to_spend(data.units.count, len(data.columns), little=little, much=much)
        return cls(gaussian_epsilon(mu, delta), delta) if mu else None

    def added_to(self, training: Guarantee) -> Guarantee:
        return dataclasses.replace(
            training,
            epsilon=training.epsilon + self.epsilon,
            delta=training.delta + self.delta,
            accountant=f"{training.accountant}, plus Gaussian DP",
        )

    def __str__(self) -> str:
        return (
            f"Profile: of the guarantee, epsilon {guarantee.rounded_up(self.epsilon, 3)} and delta "
            f"{self.delta:g} paid for noisy counts of {profile.PURPOSE}."
        )


def profiled(intake: InputSpec, data: TrainingTable, fee: ProfileBudget) -> InputSpec:
    """Spends the fee."""
    assert intake.table
    mu = gaussian_mu(fee.epsilon, fee.delta)
    found = Profile.private(keys.key_from(None), data.featurizer, data.columns, data.units, mu)
    return dataclasses.replace(intake, table=intake.table._replace(profile=found))
