"""The appendix's numbers. Differences are taken within a seed, then averaged over seeds."""

from collections.abc import Sequence

import pandas as pd

from dpshift.report.estimates import Estimate
from dpshift.studies.shift.methods import SETTINGS

SCORES = ("erm_train", "erm_test", "sl_train", "sl_test")
DIFFERENCES = ("gain", "fit_lost", "delta_g", "net_delta_g")


def means(frame: pd.DataFrame, keys: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """By group. A NaN is not skipped."""
    grouped = frame.groupby(list(keys))[list(columns)]
    if not any(frame[column].hasnans for column in columns):
        return grouped.mean()
    return grouped.mean().where(grouped.count().eq(grouped.size(), axis=0))


def by_severity(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Columns `train` and `test` by (severity, seed), averaged over a severity's test sets."""
    is_scored, run = runs.metric == metric, ["scenario", "seed", *SETTINGS]
    tests = runs.loc[is_scored & (runs.split == "test"), [*run, "severity", "value"]]
    train = runs.loc[is_scored & (runs.split == "train"), [*run, "value"]]
    pairs = tests.merge(train, on=run, how="left")
    pairs = pairs.rename(columns={"value_x": "test", "value_y": "train"})
    return means(pairs, ["severity", "seed"], ["train", "test"])


def against_erm(erm_runs: pd.DataFrame, runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """By (severity, seed), on the runs that both methods finished.

    The `sl_` columns are those of `runs`. Without ERM, its columns and the differences are NaN.
    """
    erm = by_severity(erm_runs, metric).add_prefix("erm_")
    both = erm.join(
        by_severity(runs, metric).add_prefix("sl_"), how="inner" if len(erm) else "right"
    )
    both["gain"] = both.sl_test - both.erm_test
    both["fit_lost"] = both.erm_train - both.sl_train
    both["delta_g"] = (both.erm_train - both.erm_test) - (both.sl_train - both.sl_test)
    unshifted = both.delta_g[both.index.isin([0], level="severity")].droplevel("severity")
    both["net_delta_g"] = (
        both.delta_g - unshifted.reindex(both.index.get_level_values("seed")).to_numpy()
    )
    return both


def over_seeds(frame: pd.DataFrame) -> dict[int, dict[str, Estimate]]:
    """Each severity's estimate of each column."""
    values = frame.to_numpy(float)
    return {
        int(severity): dict(zip(frame, map(Estimate.of, values[rows].T), strict=True))
        for severity, rows in sorted(frame.groupby(level="severity").indices.items())
    }


def curve(frame: pd.DataFrame, column: str) -> dict[float, Estimate]:
    return {severity: row[column] for severity, row in over_seeds(frame[[column]]).items()}


def pooled(frame: pd.DataFrame, severities: Sequence[int]) -> dict[str, Estimate]:
    """Each column's mean over `severities`, on the seeds that have them all."""
    by_seed = frame[frame.index.isin(severities, level="severity")].groupby(level="seed")
    whole = [rows.mean(skipna=False) for _, rows in by_seed if len(rows) == len(severities)]
    per_seed = pd.DataFrame(whole, columns=frame.columns, dtype=float)
    return {column: Estimate.of(per_seed[column]) for column in frame}


def seed_estimate(rows: pd.DataFrame) -> Estimate:
    """Over seeds, of each seed's mean over its rows."""
    return Estimate.of(means(rows, ["seed"], ["value"]).value)
