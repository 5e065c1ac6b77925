"""A fitted table classifier, and how it reads new tables."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.files import read_bytes
from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.release.tables import profile, quantiles
from dpshift.release.tables.encoder import TableEncoder
from dpshift.release.tables.labelled import LabelSpec, TrainingTable
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import _array, _texts, reading_from, reading_record
from dpshift.storage.files import write_text
from dpshift.version import __version__

SEED = "anyone who knows or finds the seed; fit without --seed to release"


@dataclasses.dataclass(frozen=True, eq=False)
class TableModel:
    """Everything here is public input or is covered by the ledger's guarantee.

    Attributes:
      dialect: that of the training file.
      seeded: whether the noise came from a seed, so that the ledger's epsilon is infinite.
      profile: None if the table was too small for one, or the model is older than they are.
    """

    target: LabelSpec
    dialect: Dialect
    featurizer: TableEncoder
    linear: LinearModel
    ledger: Ledger
    seeded: bool
    profile: Profile | None = None

    def predict(self, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number among `target.outcomes`, and the probability of each outcome."""
        features = self.featurizer.transform(columns)
        return self.linear.predict(features), self.linear.probabilities(features)


_LITTLE_SHARE, _MUCH_SHARE = 0.02, 0.1  # of mu squared, for the profile


def fit_table(
    data: TrainingTable,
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
    if price := profile.mu_to_spend(data.units.count, len(data.columns), little=little, much=much):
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
    key: jax.Array, data: TrainingTable, mu: float
) -> tuple[TableEncoder, list[Charge]]:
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


FORMAT, FORMAT_VERSION = "dpshift table model", 2


def save(path: Path, model: TableModel) -> None:
    featurizer, linear, guarantee = model.featurizer, model.linear, model.ledger.guarantee
    record = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION if featurizer.cell_rules > 1 else 1,
        "dpshift_version": __version__,
        "statement": str(guarantee),
        "neighbours": model.ledger.neighbours,
        "guarantee": guarantee.as_record() | ({"epsilon": None} if model.seeded else {}),
        "seeded": model.seeded,
        "ledger": [{"purpose": purpose, "mu": float(mu)} for purpose, mu in model.ledger.charges],
        "target": dataclasses.asdict(model.target),
        "margin": float(linear.margin),
        "intercept": linear.intercept.tolist(),
        "cut": linear.cut.tolist(),
        **reading_record(model.dialect, featurizer, model.profile),
        "weights": linear.weights.T.tolist(),
    }
    # A line for each field, so that `head` shows the guarantee.
    fields = (f' "{name}": {json.dumps(value, allow_nan=False)}' for name, value in record.items())
    write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


def is_model(path: Path) -> bool:
    """By its first bytes, so that a damaged model is one too."""
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(100)


def load(path: Path) -> TableModel:
    if not path.exists() or path.is_dir():
        raise DpshiftError(f"there is no model file {path}; `dpshift fit --out` writes one")
    raw = read_bytes(path)
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError) as error:
        if is_model(path):
            raise _damaged(path, "it is cut short or is not valid JSON") from error
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise DpshiftError(
            f"{path} is not a dpshift model; name the file that `dpshift fit --out` wrote first, "
            "then the table"
        )
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DpshiftError(f"{path} has format version {version}; upgrade dpshift to read it")
    try:
        checks.integer("format_version", version, at_least=1)
        return _from_record(record)
    except KeyError as error:
        raise _damaged(path, f"it has no field {error}") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, problem: object) -> DpshiftError:
    return DpshiftError(f"{path} is a damaged model file ({problem}); copy it again")


def _from_record(record: dict[str, Any]) -> TableModel:
    target = LabelSpec(**record["target"] | {"classes": _texts(record["target"], "classes")})
    dialect, featurizer, profile = reading_from(record)
    scores = 1 if len(target.outcomes) == 2 else len(target.outcomes)
    charges = tuple(Charge(**charge) for charge in record["ledger"])
    linear = LinearModel(
        weights=_array(record, "weights", (scores, featurizer.size)).T,
        intercept=_array(record, "intercept", (scores,)),
        cut=_array(record, "cut", (scores,)),
        margin=float(record["margin"]),
        charges=charges,
    )
    stated, seeded = record["guarantee"], bool(record["seeded"])
    if seeded:  # its epsilon is null, or in an earlier file that of a fit without the seed
        ledger = Ledger(Guarantee(**stated | {"epsilon": math.inf}), charges).without_covering(SEED)
    else:
        ledger = Ledger(Guarantee(**stated), charges)
    return TableModel(target, dialect, featurizer, linear, ledger, seeded, profile)
