"""The profile of a table that DP-SGD trains on, and its part of the budget."""

import dataclasses
from typing import Self

from dpshift import checks
from dpshift.privacy import guarantee, keys
from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee
from dpshift.release.intake import Intake
from dpshift.tabular import profile
from dpshift.tabular.fit import TrainingSet
from dpshift.tabular.profile import Profile

_LITTLE_SHARE, _MUCH_SHARE, _DELTA_SHARE = 0.05, 0.15, 0.1


@dataclasses.dataclass(frozen=True)
class Fee:
    """It is added to the training's epsilon and delta, which holds under any accountant."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        checks.number("the profile's epsilon", self.epsilon, above=0)
        checks.number("the profile's delta", self.delta, above=0, below=1)

    @classmethod
    def of(cls, data: TrainingSet, epsilon: float, delta: float) -> Self | None:
        """Out of a whole budget, by public numbers alone. None if the table is too small."""
        delta *= _DELTA_SHARE
        little, much = (gaussian_mu(s * epsilon, delta) for s in (_LITTLE_SHARE, _MUCH_SHARE))
        mu = profile.price(data.units.count, len(data.columns), little=little, much=much)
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


def profiled(intake: Intake, data: TrainingSet, fee: Fee) -> Intake:
    """Spends the fee."""
    assert intake.table
    mu = gaussian_mu(fee.epsilon, fee.delta)
    found = Profile.private(keys.key_from(None), data.featurizer, data.columns, data.units, mu)
    return dataclasses.replace(intake, table=intake.table._replace(profile=found))
