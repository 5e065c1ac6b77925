"""The numbers of a report. Differences are taken within a seed, then averaged over seeds."""

from typing import NamedTuple

import pandas as pd

GAP_COLUMNS = ("erm_train", "erm_test", "sl_train", "sl_test", "gain", "fit_lost", "delta_g")


class Estimate(NamedTuple):
    """A mean over seeds and their sample standard deviation. One NaN seed makes both NaN."""

    mean: float
    std: float
    seeds: int

    @classmethod
    def of(cls, values: pd.Series) -> "Estimate":
        return cls(values.mean(skipna=False), values.std(skipna=False), len(values))

    def text(self, signed: bool = False) -> str:
        if pd.isna(self.mean):
            return "n/a"
        mean = f"{round(self.mean, 3) + 0.0:{'+' if signed else ''}.3f}"
        return mean if self.seeds < 2 else f"{mean} ± {self.std:.3f}"


class Method(NamedTuple):
    """A method of a shift study at one `level`: SL's sigma, or the adaptive margin's epsilon."""

    name: str
    level: float | None = None


ERM = Method("erm")
_LEVEL_COLUMNS = {"sl": "noise_multiplier", "adaptive_margin": "epsilon"}


def private_methods(table: pd.DataFrame) -> list[Method]:
    return [
        Method(name, level)
        for name, column in _LEVEL_COLUMNS.items()
        for level in sorted(table.loc[table.method == name, column].unique())
    ]


def runs_of(table: pd.DataFrame, method: Method) -> pd.DataFrame:
    runs = table[table.method == method.name]
    return runs if method == ERM else runs[runs[_LEVEL_COLUMNS[method.name]] == method.level]


def by_severity(runs: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """Columns `train` and `test` by (severity, seed), averaged over a severity's test sets."""
    rows = runs[runs.metric == metric]
    train = rows.loc[rows.split == "train", ["scenario", "seed", "value"]]
    pairs = rows[rows.split == "test"].merge(
        train.rename(columns={"value": "train"}), on=["scenario", "seed"], how="left"
    )
    grouped = pairs.rename(columns={"value": "test"}).groupby(["severity", "seed"])
    return grouped[["train", "test"]].agg(lambda values: values.mean(skipna=False))


def unfinished_folds(table: pd.DataFrame) -> list[str]:
    """Training sets that would be averaged with others, but have finished fewer runs than they."""
    tests = table[table.split == "test"]
    if not (tests.groupby("severity").scenario.nunique() > 1).any():
        return []
    runs = table[table.metric.isin(["steps", "margin"])].scenario.value_counts()
    return list(runs.index[runs < runs.max()])


def gaps(table: pd.DataFrame, method: Method, metric: str = "accuracy") -> pd.DataFrame:
    """The appendix's table by (severity, seed), on the runs that both methods finished.

    The `sl_` columns are `method`'s. Where a study has only one method, the other's columns
    and the differences are NaN.
    """
    erm = by_severity(runs_of(table, ERM), metric).add_prefix("erm_")
    sl = by_severity(runs_of(table, method), metric).add_prefix("sl_")
    if method == ERM or erm.empty:
        return (erm if method == ERM else sl).reindex(columns=GAP_COLUMNS)
    both = erm.join(sl, how="inner")
    both["gain"] = both.sl_test - both.erm_test
    both["fit_lost"] = both.erm_train - both.sl_train
    both["delta_g"] = (both.erm_train - both.erm_test) - (both.sl_train - both.sl_test)
    return both


def over_seeds(frame: pd.DataFrame) -> dict[int, dict[str, Estimate]]:
    """Each severity's estimate of each column."""
    return {
        int(severity): {column: Estimate.of(rows[column]) for column in frame}
        for severity, rows in frame.groupby(level="severity")
    }


def pooled(frame: pd.DataFrame, severities: list[int]) -> dict[str, Estimate]:
    """Each column's mean over `severities`, on the seeds that have them all."""
    by_seed = frame[frame.index.isin(severities, level="severity")].groupby(level="seed")
    means = [rows.mean(skipna=False) for _, rows in by_seed if len(rows) == len(severities)]
    per_seed = pd.DataFrame(means, columns=frame.columns, dtype=float)
    return {column: Estimate.of(per_seed[column]) for column in frame}


def seed_estimate(rows: pd.DataFrame) -> Estimate:
    """Over seeds, of each seed's mean over its rows."""
    return Estimate.of(rows.groupby("seed").value.agg(lambda values: values.mean(skipna=False)))


def weakest_guarantee(runs: pd.DataFrame) -> pd.Series:
    """The privacy columns of the run with the largest epsilon, with the largest TVs of any."""
    weakest = runs.loc[runs.epsilon.idxmax()].copy()
    for column in ("tv_add_remove", "tv_replace_one"):
        weakest[column] = runs[column].max()
    return weakest


def margin_estimate(runs: pd.DataFrame, split: str, metric: str = "accuracy") -> Estimate:
    return Estimate.of(runs.loc[(runs.split == split) & (runs.metric == metric), "value"])
