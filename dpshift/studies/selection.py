"""Choosing among a grid's settings. It reads validation scores, and no test score."""

import math

import pandas as pd

# In a config, each takes one value or a list to choose from.
SETTINGS = ["learning_rate", "batch_size", "clip_norm"]
CONTEST = ["scenario", "method", "noise_multiplier"]


def selected(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The rows of each method's best settings, at each noise level and for each training set.

    Settings are ranked by their mean over the seeds that all rivals have finished. One that
    diverged on any seed comes last.
    """
    scores = table[(table.split == "validation") & (table.metric == metric)]
    beaten = []
    for contest, runs in scores.groupby(CONTEST):
        points = {
            point: rows.set_index("seed").value
            for point, rows in runs.groupby(SETTINGS, sort=False)
        }
        if len(points) > 1:
            seeds = list(set.intersection(*(set(values.index) for values in points.values())))
            means = {p: -math.inf if v.isna().any() else v[seeds].mean() for p, v in points.items()}
            best = max(means, key=means.__getitem__)
            beaten += [(*contest, *point) for point in points if point != best]
    if not beaten:
        return table
    return table[~pd.MultiIndex.from_frame(table[CONTEST + SETTINGS]).isin(beaten)]
