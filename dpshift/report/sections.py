"""What a report says about one study, as plain text and tables. It holds no markup."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpshift.privacy.guarantee import ROW
from dpshift.report import margin, shift
from dpshift.report.figures import Plot
from dpshift.report.parts import Conclusion, Exhibits, ReportTable, terms
from dpshift.studies import metrics
from dpshift.studies.results import Results


class Section(NamedTuple):
    """One study's part of a report: a title, warnings, the fields of `Parts`, and its results."""

    title: str
    warnings: list[str]
    summary: ReportTable
    body: Exhibits
    findings: Sequence[Conclusion]
    headline: Exhibits
    paper: Exhibits
    results: Results

    @property
    def figures(self) -> dict[str, Plot]:
        """All its figures, in the page's order."""
        return self.headline.figures | self.body.figures | self.paper.figures

    @property
    def tables(self) -> list[ReportTable]:
        """All its tables but the summary, in the page's order."""
        return [*self.body.tables, *self.paper.tables]

    @property
    def judged_by(self) -> str:
        """The verdict metric, in words."""
        return metrics.label_of(self.results.verdict_metric)

    @property
    def caveat(self) -> str:
        """A few words for every exported table and figure, if the study is partial or oracle."""
        labels = {
            "Partial study": not self.results.is_complete,
            "Oracle selection, except in verdicts": self.results.selection == "oracle",
        }
        return ". ".join(label for label, applies in labels.items() if applies)

    def terms(self, table: ReportTable) -> tuple[str, ...]:
        """What epsilon covers, for an exported table. The summary has that in its own notes."""
        return () if table is self.summary else terms(self.results.table, "run")


def describe(results: Results) -> Section:
    """Builds a study's section. Every study but the margin one is reported as a shift."""
    kind = margin if results.study == "margin" else shift
    warnings = _warnings(results) + kind.warnings(results)
    return Section(kind.title(results), warnings, **kind.parts(results)._asdict(), results=results)


def _warnings(results: Results) -> list[str]:
    """The warnings that any kind of study can get."""
    record, table, warnings = results.record, results.selected, []
    table = table[table.step.isna()]  # an untrained checkpoint's score may well be undefined
    shown = (results.metric, results.verdict_metric, f"worst_group_{results.metric}")
    if not results.is_complete:
        warnings.append(f"Partial study: {record['runs_done']} of {record['runs_planned']} runs.")
    if table.value[table.metric.isin(["accuracy", "mse"])].isna().any():
        warnings.append("A run diverged, so its cells read n/a. Lower its learning rate.")
    elif table.value[(table.split == "test") & table.metric.isin(shown)].isna().any():
        warnings.append(
            "Some cells read n/a: their rows had one class, or predictions were constant or "
            "diverged."
        )
    if diverged := int((results.table.metric == "diverged").sum()):
        warnings.append(
            f"{diverged} of {record['runs_done']} runs diverged; results.csv marks each with the "
            "metric `diverged`."
        )
    if len(results.seeds) == 1 and results.is_complete:
        warnings.append("One seed: the spread between runs is unknown.")
    data = record["data"]
    if record["config"]["delta"] * min(data["train_examples"], data.get("persons", math.inf)) >= 1:
        unit = "person" if "persons" in data else "row"
        warnings.append(f"Delta is 1/n or more, which allows a whole {unit} to be published.")
    is_by_row = ((table.unit == ROW) & (table.epsilon < math.inf)).any()
    if is_by_row and (most := data.get("rows_per_person", 1)) > 1:
        warnings.append(f"Epsilon is for one row, and one person has up to {most} training rows.")
    return warnings
