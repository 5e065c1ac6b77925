"""What a report says about a shift study."""

from dpshift.report.parts import Parts
from dpshift.report.shift import paper, plots, verdict, wording
from dpshift.report.shift import tables as scores
from dpshift.report.shift.comparison import ERM, ShiftResults
from dpshift.studies.metrics import METRICS
from dpshift.studies.results import Results


def title(results: Results) -> str:
    record = results.record
    return f"{results.study.capitalize()} shift on {record['data']['name']} ({record['model']})"


def parts(results: Results) -> Parts:
    # No verdict may rest on a choice that read the test rows.
    fair = shown = ShiftResults.of(results, results.validated)
    if results.selection == "oracle":
        shown = ShiftResults.of(results, results.selected)
    verdicts = verdict.judge(fair)
    stored = [metric for metric in shown.tests.metric.unique() if metric in METRICS]

    figures = plots.effective_robustness(fair) if verdicts else {}
    figures |= plots.scores(shown) | plots.paper_figures(shown)
    tables = [scores.verdict_table(fair, verdicts)] if verdicts else []
    if ERM in shown.methods and shown.rivals:
        tables.append(scores.delta_g_table(shown))
    if "accuracy" in stored:
        tables.append(scores.stability_table(fair))
    tables += [paper.table(shown, method) for method in shown.rivals or shown.methods]
    if verdicts and fair.corruptions:
        tables.append(scores.corruption_table(fair))
    if shown.has_groups:
        tables.append(scores.group_table(shown))
    tables += [scores.test_set_table(shown, metric) for metric in stored]
    if results.record.get("format_version") != 1:  # it has no columns for them
        tables.append(scores.settings_table(fair))
    summary = scores.summary(shown, wording.under_summary(shown))
    return Parts(summary, figures, tables, wording.sentences(fair, verdicts))
