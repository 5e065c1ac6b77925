"""The tables that tell robustness from underfitting."""

from collections.abc import Sequence

import pandas as pd

from dpshift.privacy import guarantee
from dpshift.report.estimates import INTERVALS, Estimate
from dpshift.report.parts import Table
from dpshift.report.shift import gaps, robustness
from dpshift.report.shift.study import Study
from dpshift.report.shift.verdict import Verdict
from dpshift.studies import metrics

_EFFECTIVE = (
    "Effective robustness is the shifted {} less that of ERM at the same in-distribution score, "
    "read from ERM's checkpoints. Its interval also spans the doubt about ERM's curve. The "
    "verdict is the side of 0 on which the whole interval lies."
)
_TV = (
    "The bound is on the gap's expectation over training sets, so a measured gap may pass it by "
    "the sampling error of its rows. It says nothing of a shifted gap, and a bound of 1 nothing."
)
_TV_BY_PERSON = "It holds for scores that weigh each person alike, and these weigh each row alike."
_TV_ALONE = "It is that of the chosen run, had nothing else been tried."


def verdict_table(study: Study, verdicts: Sequence[Verdict]) -> Table:
    score = study.results.verdict_metric
    rows = [
        (
            study.labels[row.method],
            study.levels[row.severity],
            row.verdict,
            *(cell.text() for cell in (row.effective, row.gain, row.familiar, row.shifted)),
            str(row.seeds),
        )
        for row in verdicts
    ]
    header = ("Method", study.level_header, "Verdict", "Effective robustness", "Gain")
    scores = ("In distribution", "Shifted", "Seeds")
    notes = [_EFFECTIVE.format(metrics.label_of(score)), INTERVALS]
    notes += ["Lower is better here."] if metrics.is_loss(score) else []
    reasons = dict.fromkeys(row.reason for row in verdicts if row.reason)
    notes += [f"No verdict where {reason}." for reason in reasons]
    return Table(f"Verdicts, by {metrics.label_of(score)}", header + scores, rows, tuple(notes))


def corruption_table(study: Study) -> Table:
    rows = []
    for name in study.corruptions:
        baseline, cells = robustness.Baseline(study, name), []
        for method in study.rivals:
            row = gaps.pooled(baseline.against(method), study.severities)
            found = robustness.interval(
                study, row, method, len(study.corruptions), study.severities
            )
            cells.append("out of reach" if row["above"].mean or row["below"].mean else found.text())
        rows.append((name, *cells))
    header = ("Corruption", *(study.labels[method] for method in study.rivals))
    caption = "Effective robustness under each corruption, averaged over severities"
    note = "Brackets are 95% t intervals, paired by seed, that hold together for each method."
    return Table(caption, header, rows, (note,), is_detail=True)


def delta_g_table(study: Study) -> Table:
    rows = []
    for method in study.rivals:
        for severity, row in gaps.over_seeds(study.gaps[method]).items():
            cells = [
                study.interval(row[column], method, len(study.levels), [severity]).text()
                for column in ("delta_g", "gain", "fit_lost", "net_delta_g")
            ]
            net = cells.pop() if severity else ""
            rows.append((study.labels[method], study.levels[severity], *cells[:3], net))
    header = ("Method", study.level_header, "Delta_G", "Gain", "Fit lost", "Net of no shift")
    note = "A model that learns nothing has nothing to lose, so even the net value can favour it."
    caption = "Delta_G as Gain plus Fit lost, and net of its value with no shift"
    return Table(caption, header, rows, (note, INTERVALS))


def stability_table(study: Study) -> Table:
    """TV bounds the mean of a score of single rows between 0 and 1, so this is always accuracy."""
    rows, several = [], study.table.scenario.nunique() > 1
    for method in (method for method in study.methods if not method.variant):
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            train = (
                runs[(runs.split == "train") & (runs.metric == "accuracy")].set_index("seed").value
            )
            familiar = robustness.in_distribution(runs, "accuracy")
            familiar.index = familiar.index.get_level_values("seed")
            scores: tuple[pd.Series, ...] = (train, familiar, train - familiar)
            cells = [Estimate.of(values).text() for values in scores]
            bound = guarantee.rounded_up(runs.tv_replace_one.max(), 3)
            rows.append((study.labels[method], *[scenario] * several, *cells, bound))
    header = ("Method", *["Training set"] * several, "Train", "In distribution", "Gap", "TV bound")
    caption = "The in-distribution gap in accuracy, beside its replace-one TV bound"
    is_by_person = "persons" in study.results.record["data"]
    notes = [_TV, *[_TV_BY_PERSON] * is_by_person, *[_TV_ALONE] * (study.results.tuning != "free")]
    return Table(caption, header, rows, tuple(notes))
