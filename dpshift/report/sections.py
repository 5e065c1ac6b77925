"""What a report says about one study, as plain text and tables. It holds no markup."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpshift.privacy.guarantee import ROW
from dpshift.report import margin, shift
from dpshift.report.figures import Plot
from dpshift.report.parts import ReportTable, terms
from dpshift.report.shift import wording
from dpshift.studies import metrics
from dpshift.studies.results import Results


class Section(NamedTuple):
    """`summary` is the table short enough for a terminal; `figures` are by their captions."""

    title: str
    warnings: list[str]
    summary: ReportTable
    figures: dict[str, Plot]
    tables: list[ReportTable]
    findings: Sequence[str]
    results: Results

    @property
    def judged_by(self) -> str:
        return metrics.label_of(self.results.verdict_metric)

    @property
    def caveat(self) -> str:
        """The few words that must travel with any table or figure."""
        labels = {
            "Partial study": not self.results.is_complete,
            "Oracle selection, except in verdicts": self.results.selection == "oracle",
        }
        return ". ".join(label for label, applies in labels.items() if applies)

    def terms(self, table: ReportTable) -> tuple[str, ...]:
        """What an epsilon means, for a table that leaves the page without the summary's notes."""
        return () if table is self.summary else terms(self.results.table, "run")


def describe(results: Results) -> Section:
    if results.study == "margin":
        title, own, parts = margin.title(results), margin.warnings(results), margin.parts(results)
    else:
        title, own, parts = shift.title(results), wording.warnings(results), shift.parts(results)
    return Section(title, _warnings(results) + own, *parts, results)


def _warnings(results: Results) -> list[str]:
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
    if len(record["config"]["seeds"]) == 1:
        warnings.append("One seed: the spread between runs is unknown.")
    data = record["data"]
    if record["config"]["delta"] * min(data["train_examples"], data.get("persons", math.inf)) >= 1:
        unit = "person" if "persons" in data else "row"
        warnings.append(f"Delta is 1/n or more, which allows a whole {unit} to be published.")
    is_by_row = ((table.unit == ROW) & (table.epsilon < math.inf)).any()
    if is_by_row and (most := data.get("rows_per_person", 1)) > 1:
        warnings.append(f"Epsilon is for one row, and one person has up to {most} training rows.")
    return warnings
