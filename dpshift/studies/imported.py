"""Scores that were computed elsewhere, as a study's folder that gets verdicts and a report."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.data.persons import lasting_numbers
from dpshift.data.readers import tables
from dpshift.data.readers.cells import fold
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.tables import JoinedTables
from dpshift.studies import halves, journal, merge, metrics, store
from dpshift.studies.results import Results

_REQUIRED = ("method", "seed", "shift", "value")
_TEXTS = ("method", "shift", "metric", "scenario", "person")
_WHOLE = ("seed", "severity", "step", "count", "row")
_NUMBERS = (*_WHOLE, "value", "learning_rate", "epsilon", "delta")
_TEST_SET = ["scenario", "shift", "severity"]
_SCORE = ["method", "epsilon", "learning_rate", "step", "seed", *_TEST_SET, "metric"]
_OWN_STUDY = {"study": "covariate", "dataset": "your scores", "model": "trained elsewhere"}
STATED = "as stated"


def import_scores(
    scores: pd.DataFrame | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    beside: str | os.PathLike[str] | None = None,
) -> Results:
    """Stores scores that were computed elsewhere as a study, for `verdicts` and `write_report`.

    An epsilon in these rows is shown as you state it. Nothing here checks it.

    Args:
      scores: a DataFrame, or a CSV or Parquet file, with one score a row, in these columns:
        - `method`, `seed` and `value`. Ordinary training is the method "erm".
        - `shift`: the test set's name, which is "none" for the one without a shift.
        - `count`: the rows of the test set, or of the smallest group or class that the score rests
          on. Intervals then allow for the worst that so many rows could do.
        - Or, for narrower intervals, `row`: each test row has a line of its own, with its place in
          the test set and its own value, such as 1 if it was classified rightly. `person` says
          whose it is.
        - Optionally `metric` (by default "accuracy"), `epsilon` with `delta`, and `learning_rate`.
          `step` marks a checkpoint of ERM. `severity` and `scenario` tell test sets of one name
          apart.
      out: a new folder for the study.
      beside: the folder of a finished study on the same test sets. Its results are copied into
        `out`, and give ERM's curves and each `count`.

    Returns:
      The `Results` that `out` now holds.

    Raises:
      DpshiftError: if a column is missing, unknown or malformed, if a score is given twice, or if
        `out` holds a study.

    Example:
      >>> import dpshift, pandas as pd
      >>> rows = [("erm", 0, 0.5, 0.5), ("erm", 9, 0.8, 0.6), ("erm", None, 0.9, 0.7)]
      >>> rows += [("mine", None, 0.85, 0.8)]
      >>> scores = pd.DataFrame(
      ...     {"method": method, "step": step, "seed": seed, "shift": shift, "value": value}
      ...     for method, step, *values in rows
      ...     for shift, value in zip(("none", "abroad"), values)
      ...     for seed in (0, 1, 2)
      ... )
      >>> results = dpshift.import_scores(scores.assign(count=20_000), "mine")
      >>> dpshift.verdicts(results, primary=True).verdict.tolist()
      ['more robust']
    """
    folder = Path(out).expanduser()
    if journal.holds_a_study(folder) or (folder / store.RESULTS).exists():
        raise DpshiftError(f"{folder} already holds results; choose another folder")
    base = merge.load_results(beside) if beside else None
    if base and (base.study == "margin" or not base.is_complete):
        raise DpshiftError(f"{beside} holds no finished shift study; name one, or finish it")
    source = _read(scores)
    given = _on_test_sets(_columns(source), source, base)
    _check_complete(given, source)
    rows = _by_score(given, source) if "row" in source.names else _checked(given, source)
    table = _as_table(rows, base)
    results = Results(table, _record(table, list(rows.method.unique()), base))
    journal.make_folder(folder)
    store.save(folder, results)
    return store.load(folder)


def _read(scores: Any) -> JoinedTables:
    if isinstance(scores, pd.DataFrame):
        source = tables.from_pandas(scores)
    elif isinstance(scores, str | os.PathLike):
        source = JoinedTables.read([Path(scores).expanduser()], _REQUIRED, Dialect())
    else:
        raise DpshiftError(
            "scores must be a pandas DataFrame, or the path of a CSV or Parquet file"
        )
    source.require(_REQUIRED)
    # pandas saves its index under no name.
    named = (name for name in source.names if name and not name.startswith(("unnamed", "column")))
    if unknown := [name for name in named if name not in (*_TEXTS, *_NUMBERS)]:
        raise DpshiftError(
            f"the scores have a column {unknown[0]!r}; remove it, or rename it to one of "
            f"{', '.join((*_TEXTS, *_NUMBERS))}"
        )
    if not sum(source.sizes):
        raise DpshiftError("the scores have no rows; add some")
    return source


def _refuse(source: JoinedTables, is_wrong: Any, column: str, fix: str) -> None:
    if np.any(is_wrong):
        raise DpshiftError(f"{source.place(int(np.argmax(is_wrong)), column)}; {fix}")


def _columns(source: JoinedTables) -> pd.DataFrame:
    """Every column in its type. One that was not given is empty."""
    count = sum(source.sizes)
    found: dict[str, Any] = dict.fromkeys(_NUMBERS, np.full(count, math.nan))
    found |= source.numbers([name for name in _NUMBERS if name in source.names])
    for name in set(_NUMBERS) & set(source.names):
        is_blank = pd.Series(source.cells(name)).map(fold).isin(["", "nan", "na", "n/a", "inf"])
        is_needed = name in ("seed", "row")
        _refuse(source, np.isnan(found[name]) & (is_needed | ~is_blank), name, "give a number")
        if name in _WHOLE:
            is_odd = (found[name] % 1 > 0) | (found[name] < (name == "count"))
            _refuse(source, is_odd, name, "give a whole number")
    for name in _TEXTS:
        cells = pd.Series(
            source.cells(name) if name in source.names else [""] * count, dtype=object
        )
        found[name] = cells.map({cell: " ".join(cell.split()) for cell in cells.unique()})
    given = pd.DataFrame(found)
    given["metric"] = given.metric.replace("", "accuracy")
    for name in ("method", "metric"):
        given[name] = given[name].map(lambda text: re.sub("[ -]", "_", fold(text)))
        is_name = given[name].str.fullmatch("[a-z][a-z0-9_]*") & ~given[name].isin(metrics.FACTS)
        _refuse(source, ~is_name, name, "name it with letters, digits and underscores")
    _refuse(source, given["shift"] == "", "shift", 'name the test set, or write "none"')
    least, most = np.array([metrics.metric_of(name).limits for name in given.metric]).T
    is_outside = (given.value < least) | (given.value > most)
    _refuse(source, is_outside, "value", "give a share, not a percentage, or name its metric")
    _refuse(
        source, given.step.notna() & (given.method != "erm"), "step", "only erm has checkpoints"
    )
    is_bare = given.epsilon.notna() & ~(given.delta.between(0, 1) & (given.epsilon > 0))
    _refuse(source, is_bare, "epsilon", "give a positive one, with its delta in a column")
    return given


def _on_test_sets(given: pd.DataFrame, source: JoinedTables, base: Results | None) -> pd.DataFrame:
    """Gives each row the names, and the size, of its test set: one of `base`, or a new one."""
    folded = given["shift"].map(fold)
    given["shift"] = (
        given["shift"].groupby(folded).transform("first").mask(folded == "none", "none")
    )
    if base is None:
        numbers = {name: n for n, name in enumerate(dict.fromkeys(["none", *given["shift"]]))}
        is_home = given["shift"] == "none"
        origin = "generated" if given.severity[~is_home].notna().any() else "natural"
        return given.assign(
            scenario=given.scenario.replace("", "original"),
            severity=given.severity.fillna(given["shift"].map(numbers)).mask(is_home, 0),
            origin=np.where(is_home, "held out", origin),
        )
    taken = given.method.isin(base.table.method.unique())
    _refuse(source, taken, "method", "the study beside it has that method, so rename yours")
    tests = base.table[(base.table.split == "test") & (base.table.group == "")]
    sets = tests.drop_duplicates(_TEST_SET)[[*_TEST_SET, "origin", "count"]]
    asked = given.groupby(_TEST_SET, dropna=False, sort=False).ngroup().to_numpy()
    places = []
    for number, row in enumerate(given.drop_duplicates(_TEST_SET).itertuples()):
        is_it = sets["shift"].map(fold) == fold(row.shift)
        is_it &= sets.scenario.map(fold) == fold(row.scenario) if row.scenario else True
        is_it &= True if math.isnan(row.severity) else sets.severity == row.severity
        fix = f"the study's test sets are {', '.join(sets['shift'].unique()[:12])}"
        fix = (
            "several test sets have that name, so add severity or scenario" if is_it.any() else fix
        )
        _refuse(source, (asked == number) & (is_it.sum() != 1), "shift", fix)
        places.append(int(is_it.to_numpy().argmax()))
    found = sets.iloc[np.array(places)[asked]].reset_index(drop=True)
    if "row" in source.names:
        fix = "count the rows of each test set from 0"
        _refuse(source, given.row >= found["count"].astype(float), "row", fix)
    return given.assign(**found)


def _check_complete(given: pd.DataFrame, source: JoinedTables) -> None:
    """A misspelt name would otherwise pass for another test set."""
    model = given.groupby(
        [name for name in _SCORE if name not in (*_TEST_SET, "metric")], dropna=False
    ).ngroup()
    on_set = model.groupby([given[name] for name in _TEST_SET]).transform("nunique")
    is_lacking = on_set < model.groupby(given.scenario).transform("nunique")
    fix = "not every model is scored on that test set, so correct its name or add their scores"
    _refuse(source, is_lacking & (on_set == on_set[is_lacking].min()), "shift", fix)


def _checked(given: pd.DataFrame, source: JoinedTables) -> pd.DataFrame:
    fix = "an earlier row has the same method, seed, test set and metric, so tell them apart"
    _refuse(source, given.duplicated(_SCORE), "value", fix)
    if given["count"].isna().any():
        raise DpshiftError(
            "an interval needs the size of each test set; give every score a count, or give each "
            "test row's own value with its row"
        )
    return given.assign(halves="")


def _by_score(given: pd.DataFrame, source: JoinedTables) -> pd.DataFrame:
    """Averages the values of single test rows, over each whole set and over its halves."""
    _refuse(source, given.duplicated([*_SCORE, "row"]), "row", "give each row of a test set once")
    is_mean = given.metric.isin(["accuracy", "mse"]) | ~given.metric.isin(metrics.METRICS)
    is_mean &= given.metric == given.metric.map(metrics.base_of)
    _refuse(source, ~is_mean, "metric", "that is no mean over rows, so give it whole, with count")
    has_persons = "person" in source.names
    ids = lasting_numbers(given.person.to_numpy(), "person") if has_persons else given.row
    blocks, found = halves.blocks_of(np.asarray(ids, np.int64)), []
    for kept in given.groupby(_SCORE, dropna=False, sort=False).indices.values():
        with np.errstate(invalid="ignore"):
            means = halves.Subsets(blocks[kept]).mean(given.value.to_numpy()[kept])
        whole = {"value": means[0], "count": len(kept), "halves": halves.as_text(means)}
        found.append(given.iloc[kept[0]].to_dict() | whole)
    rows = pd.DataFrame(found)
    if (rows.groupby(_TEST_SET)["count"].nunique() > 1).any():
        raise DpshiftError("the models were scored on different rows of a test set; add the rest")
    return rows


def _as_table(rows: pd.DataFrame, base: Results | None) -> pd.DataFrame:
    finished = rows[rows.step.isna()]
    if (finished.groupby(["method", "epsilon"], dropna=False).learning_rate.nunique() > 1).any():
        raise DpshiftError(
            "a method has finished models at several learning rates; keep the one that you chose, "
            "and give ERM's others as checkpoints, with a step"
        )
    is_private, first = rows.epsilon.notna(), base.table.iloc[0] if base else {}
    rows = rows.assign(
        method=rows.method.mask(rows.step.notna(), "erm+checkpoint"),
        split="test",
        target_epsilon=rows.epsilon,
        epsilon=rows.epsilon.fillna(math.inf),
        **dict.fromkeys(("unit", "relation", "accountant"), np.where(is_private, STATED, "")),
        **{name: first.get(name, default) for name, default in _OWN_STUDY.items()},
    )
    if base is None:
        sizes = rows.groupby(_TEST_SET)["count"].transform("min")
        rarest = rows.assign(value=sizes, halves="")[rows.step.isna()]
        rarest = rarest.drop_duplicates([name for name in _SCORE if name != "metric"])
        rows = pd.concat([rows, *(rarest.assign(metric=name) for name in metrics.RAREST)])
    table = store.as_table(rows.to_dict("records"))
    return pd.concat([base.table, table], ignore_index=True) if base else table


def _record(table: pd.DataFrame, methods: list[str], base: Results | None) -> dict[str, Any]:
    about = f"The scores of {', '.join(methods)} were computed elsewhere, and are shown as stated."
    metric = table.metric.iloc[0]
    record: dict[str, Any] = (
        dict(base.record)
        if base
        else {
            "config": {"study": _OWN_STUDY["study"], "methods": [], "seeds": [], "delta": 0},
            "data": {"name": _OWN_STUDY["dataset"], "task": "", "train_examples": 0},
            "metric": metrics.base_of(metric),
            "verdict_metric": metric,
            "model": _OWN_STUDY["model"],
            "about": "",
            "runs_done": 0,
            "runs_planned": 0,
            "environment": store.environment(),
        }
    )
    seeds = sorted(table.seed.unique().tolist())
    # A fingerprint of its own keeps the folder from being resumed, extended or pooled.
    digest = f"{pd.util.hash_pandas_object(table.value).sum():x}"
    return record | {
        "config": record["config"] | {"methods": [*record["config"]["methods"], *methods]},
        "data": record["data"] | {"fingerprint": digest},
        "own_parts": record.get("own_parts", {}) | {"scores": "imported"},
        "about": f"{record['about']} {about}".strip(),
        "seeds": seeds,
    }
