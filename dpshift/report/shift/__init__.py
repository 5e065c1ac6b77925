"""What a report says about a shift study.

`studies.verdict` judges it, and `comparison` gives every other score its interval. The others
present them: `wording`, `tables`, `plots`, and `paper` for the source paper's measure and values.
"""

from dpshift.report.parts import Exhibits, Parts
from dpshift.report.shift import paper, plots, tables, wording
from dpshift.report.shift.comparison import ShiftResults
from dpshift.report.shift.wording import warnings as warnings
from dpshift.studies.results import Results
from dpshift.studies.verdict.compared import ERM
from dpshift.studies.verdict.judge import Judge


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
    judge, stored = Judge(validated), results.metric_names
    primary, secondary = judge.primary(), judge.secondary()

    headline, figures = plots.forests(validated, primary, secondary)
    figures |= plots.beside_curves(validated, judge) if primary else {}
    further = [tables.verdict_table(validated, judge, primary, is_primary=True)] if primary else []
    if len(secondary) > len(primary):
        further.append(tables.verdict_table(validated, judge, secondary, is_primary=False))
    if primary and validated.corruptions:
        further.append(tables.corruption_table(validated))
    if shown.has_groups:
        further.append(tables.group_table(shown))
    further += [tables.test_set_table(shown, metric) for metric in stored]
    has_training_scores = (shown.table.split == "train").any()
    if "accuracy" in stored and has_training_scores:
        further.append(tables.stability_table(validated))
    if results.record.get("format_version") != 1:  # that version stored no settings
        further.append(tables.settings_table(validated))
    return Parts(
        tables.summary(shown, wording.under_summary(shown)),
        Exhibits(figures | plots.scores(shown), further),
        wording.findings(validated, judge, primary, secondary),
        Exhibits(headline, []),
        _like_the_paper(shown) if has_training_scores else Exhibits({}, []),
    )


def _like_the_paper(study: ShiftResults) -> Exhibits:
    found = [paper.delta_g_table(study)] if ERM in study.methods and study.other_methods else []
    found += [paper.table(study, method) for method in study.other_methods or study.methods]
    return Exhibits(paper.paper_figures(study), found)
