"""Choosing among a grid's settings. It reads validation scores, and no test score."""

import pandas as pd

# In a config, each takes one value or a list to choose from.
SETTINGS = ["learning_rate", "batch_size", "clip_norm"]
CONTEST = ["scenario", "method", "noise_multiplier"]


def selected(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The rows of each method's best settings, at each noise level and for each training set.

    Settings are ranked by how many seeds they have finished, then by the mean over those. One that
    diverged on any seed comes last.
    """
    scores = table[(table.split == "validation") & (table.metric == metric)]
    means = scores.groupby(CONTEST + SETTINGS, sort=False).value.agg(
        seeds="size", mean=lambda values: values.mean(skipna=False)
    )
    ranked = means.assign(is_scored=means["mean"].notna()).sort_values(
        ["is_scored", "seeds", "mean"], ascending=False, kind="stable"
    )
    beaten = ranked.index[ranked.reset_index().duplicated(CONTEST)]
    return table[~pd.MultiIndex.from_frame(table[CONTEST + SETTINGS]).isin(beaten)]
