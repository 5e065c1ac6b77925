"""From a raw table to a model. Quantiles, the profile and the classifier share one budget."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import fold
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect, read_table
from dpshift.data.readers.totals import refuse_totals
from dpshift.margin.fit import fit_linear
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.privacy.units import Units
from dpshift.tabular import profile, quantiles
from dpshift.tabular.features import Featurizer
from dpshift.tabular.labels import Target, person_ids, read_units
from dpshift.tabular.model import SEED, TableModel
from dpshift.tabular.profile import Profile

_LITTLE_SHARE, _MUCH_SHARE = 0.02, 0.1  # of mu squared, for the profile


@dataclasses.dataclass(frozen=True)
class Roles:
    """What the user says about the columns. All of it is public."""

    target: Target
    unit: str | None = None
    text: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()
    bounds: Sequence[tuple[str, float, float]] = ()

    def by_column(self) -> dict[str, str]:
        """The flag that names each column, by folded name."""
        named = {
            "label": [self.target.column],
            "unit": [] if self.unit is None else [self.unit],
            "text": self.text,
            "categorical": self.categorical,
            "drop": self.drop,
            "bounds": [name for name, _, _ in self.bounds],
        }
        roles: dict[str, str] = {}
        for role, names in named.items():
            for name in names:
                if not fold(name):
                    raise DpshiftError(f"--{role} has a blank column name; name a column")
                if role == "bounds" and roles.get(fold(name)) == role:
                    raise DpshiftError(f"--bounds names {name!r} twice; keep one range")
                earlier = roles.setdefault(fold(name), role)
                if earlier != role and (earlier, role) != ("unit", "drop"):
                    raise DpshiftError(f"--{earlier} and --{role} both name {name!r}; keep one")
        return roles


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSet:
    """A table that passed every check. Nothing has been spent on it; its knots are the bounds."""

    roles: Roles
    dialect: Dialect
    featurizer: Featurizer
    columns: list[Column]
    labels: np.ndarray
    units: Units
    person_ids: frozenset[str] = frozenset()

    @classmethod
    def read(cls, path: Path, roles: Roles, dialect: Dialect) -> Self:
        role = roles.by_column()
        table = read_table(path, role, dialect, at_least=2)
        refuse_totals(table)
        names = sorted(n for n in table.columns if role.get(n) not in ("label", "unit", "drop"))
        if not names:
            raise DpshiftError(f"{path} has no column left to learn from; keep at least one")
        kinds = [role[n] if role.get(n) in ("text", "categorical") else "auto" for n in names]
        knots = np.zeros((len(names), quantiles.KNOTS))
        for name, low, high in roles.bounds:
            knots[names.index(fold(name))] = np.linspace(low, high, quantiles.KNOTS)
        featurizer = Featurizer(tuple(names), tuple(kinds), knots)
        labels, units = roles.target.class_numbers(table), read_units(table, roles.unit)
        columns, ids = featurizer.parse(table), person_ids(table, roles.unit)
        return cls(roles, table.dialect, featurizer, columns, labels, units, ids)


def fit_table(
    data: TrainingSet,
    *,
    epsilon: float,
    delta: float,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> TableModel:
    """`options` go to `fit_linear`."""
    mu = gaussian_mu(epsilon, delta)
    knots_key, classifier_key, profile_key = jax.random.split(keys.key_from(seed), 3)
    featurizer, charges = _with_private_knots(knots_key, data, mu)
    little, much = (mu * math.sqrt(share) for share in (_LITTLE_SHARE, _MUCH_SHARE))
    found = None
    if price := profile.price(data.units.count, len(data.columns), little=little, much=much):
        found = Profile.private(profile_key, featurizer, data.columns, data.units, price)
        charges.append(Charge(profile.PURPOSE, price))
    linear = fit_linear(
        classifier_key,
        featurizer.transform(data.columns),
        data.labels,
        classes=len(data.roles.target.outcomes),
        mu=math.sqrt(mu**2 - sum(charge.mu**2 for charge in charges)),
        units=data.units,
        rescale_columns=False,
        **options or {},
    )
    unit = unit_name(data.roles.unit)
    ledger = Ledger.of([*charges, *linear.charges], epsilon=epsilon, delta=delta, unit=unit)
    ledger = ledger if seed is None else ledger.without_covering(SEED)
    return TableModel(
        data.roles.target, data.dialect, featurizer, linear, ledger, seed is not None, found
    )


def _with_private_knots(
    key: jax.Array, data: TrainingSet, mu: float
) -> tuple[Featurizer, list[Charge]]:
    featurizer = data.featurizer
    # Any column may hold numbers: knowing which do would take a look at the rows.
    unknown = [
        index
        for index, kind in enumerate(featurizer.kinds)
        if kind == "auto" and not featurizer.knots[index].any()
    ]
    share = quantiles.budget_share(mu, data.units.count, len(unknown))
    if not share:
        return featurizer, []
    charge = Charge("histograms of the numbers in each column", mu * math.sqrt(share))
    values = [data.columns[index].numbers[data.columns[index].codes] for index in unknown]
    knots = featurizer.knots.copy()
    knots[unknown] = quantiles.private_knots(key, values, data.units, charge.mu)
    return dataclasses.replace(featurizer, knots=knots), [charge]
