"""The model file: JSON that holds the guarantee, public input and noisy numbers, and no more."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.files import read_bytes
from dpshift.margin.model import LinearModel
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.storage.files import write_text
from dpshift.tabular.features import CELL_RULES, KINDS, Featurizer
from dpshift.tabular.labels import Target
from dpshift.tabular.model import SEED, TableModel
from dpshift.tabular.profile import SLOTS, Profile
from dpshift.tabular.quantiles import KNOTS
from dpshift.version import __version__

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


def reading_record(
    dialect: Dialect, featurizer: Featurizer, profile: Profile | None
) -> dict[str, Any]:
    """How a model reads tables. One of version 1 has neither `cell_rules` nor `profile`."""
    record = {
        "dialect": dataclasses.asdict(dialect),
        "columns": featurizer.names,
        "kinds": featurizer.kinds,
        "buckets": featurizer.buckets,
        "knots": featurizer.knots.tolist(),
    }
    if featurizer.cell_rules == 1:
        return record
    stored = profile and {"stddev": profile.stddev, "shares": profile.shares.tolist()}
    return record | {"cell_rules": featurizer.cell_rules, "profile": stored}


def reading_from(record: dict[str, Any]) -> tuple[Dialect, Featurizer, Profile | None]:
    """How a stored model reads tables. A damaged record raises one of Python's own errors."""
    layout = record["dialect"]
    dialect = Dialect(**layout | {"columns": layout["columns"] and _texts(layout, "columns")})
    names, kinds = _texts(record, "columns"), _texts(record, "kinds")
    if len(kinds) != len(names) or not set(kinds) <= set(KINDS):
        raise ValueError("its kinds do not match its columns")
    knots = _array(record, "knots", (len(names), KNOTS))
    if (knots[:, 1:] < knots[:, :-1]).any():
        raise ValueError("its knots are out of order")
    buckets = checks.integer("buckets", record["buckets"], at_least=1)
    rules = checks.integer(
        "cell_rules", record.get("cell_rules", 1), at_least=1, at_most=CELL_RULES
    )
    profile = None
    if stored := rules > 1 and record["profile"]:
        stddev = checks.number("the profile's stddev", stored["stddev"], above=0)
        profile = Profile(_array(stored, "shares", (len(names), SLOTS)), stddev)
    return dialect, Featurizer(names, kinds, knots, buckets, rules), profile


def _from_record(record: dict[str, Any]) -> TableModel:
    target = Target(**record["target"] | {"classes": _texts(record["target"], "classes")})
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


def _texts(record: dict[str, Any], field: str) -> tuple[str, ...]:
    texts = record[field]
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(f"{field} is not a list of names")
    return tuple(texts)


def _array(record: dict[str, Any], field: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(record[field], np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{field} is not {' x '.join(map(str, shape))} finite numbers")
    return array
