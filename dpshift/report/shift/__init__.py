"""What a report says about a shift study.

`comparison` arranges the results by method and shift, and `verdict` judges them. The other modules
present them: `wording`, `tables`, `plots`, and `paper` for the source paper's published values.
"""

from dpshift.report.parts import Parts
from dpshift.report.shift import paper, plots, tables, verdict, wording
from dpshift.report.shift.comparison import ERM, ShiftResults
from dpshift.report.shift.wording import warnings as warnings
from dpshift.studies.metrics import METRICS
from dpshift.studies.results import Results


def title(results: Results) -> str:
    """The section's heading, which names the shift, the dataset and the model."""
    record = results.record
    return f"{results.study.capitalize()} shift on {record['data']['name']} ({record['model']})"


def parts(results: Results) -> Parts:
    """The section's summary, figures, tables and findings, in the page's order."""
    # No verdict may rest on a choice that read the test rows.
    validated = shown = ShiftResults.of(results, results.validated)
    if results.selection == "oracle":
        shown = ShiftResults.of(results, results.selected)
    verdicts = verdict.judge(validated)
    stored = [metric for metric in shown.tests.metric.unique() if metric in METRICS]

    figures = plots.effective_robustness(validated) if verdicts else {}
    figures |= plots.scores(shown) | plots.paper_figures(shown)
    further = [tables.verdict_table(validated, verdicts)] if verdicts else []
    if ERM in shown.methods and shown.other_methods:
        further.append(tables.delta_g_table(shown))
    if "accuracy" in stored:
        further.append(tables.stability_table(validated))
    further += [paper.table(shown, method) for method in shown.other_methods or shown.methods]
    if verdicts and validated.corruptions:
        further.append(tables.corruption_table(validated))
    if shown.has_groups:
        further.append(tables.group_table(shown))
    further += [tables.test_set_table(shown, metric) for metric in stored]
    if results.record.get("format_version") != 1:  # that version stored no settings
        further.append(tables.settings_table(validated))
    summary = tables.summary(shown, wording.under_summary(shown))
    return Parts(summary, figures, further, wording.sentences(validated, verdicts))
