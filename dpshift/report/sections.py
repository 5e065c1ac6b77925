"""What a report says about one study, as plain text and tables. It holds no markup."""

from typing import NamedTuple

from dpshift.report import margin, shift
from dpshift.report.parts import Table
from dpshift.studies.store import Results


class Section(NamedTuple):
    """`summary` is the table short enough for a terminal; `figures` maps alt text to an image."""

    title: str
    warnings: list[str]
    summary: Table
    figures: dict[str, str]
    tables: list[Table]
    results: Results


def describe(results: Results) -> Section:
    if results.study == "margin":
        warnings = _warnings(results) + margin.warnings(results)
        return Section(margin.title(results), warnings, *margin.parts(results), results)
    warnings = _warnings(results) + shift.warnings(results)
    return Section(shift.title(results), warnings, *shift.parts(results), results)


def _warnings(results: Results) -> list[str]:
    record, table, warnings = results.record, results.selected, []
    if not results.is_complete:
        warnings.append(f"Partial study: {record['runs_done']} of {record['runs_planned']} runs.")
    if table.value[table.metric.isin(["accuracy", "mse"])].isna().any():
        warnings.append("A run diverged, so its cells read n/a. Lower its learning rate.")
    elif table.value[table.split == "test"].isna().any():
        warnings.append(
            "Some cells read n/a: their rows had one class, or predictions were constant or "
            "diverged."
        )
    if len(record["config"]["seeds"]) == 1:
        warnings.append("One seed: the spread between runs is unknown.")
    if record["config"]["delta"] * record["data"]["train_examples"] >= 1:
        warnings.append("Delta is 1/n or more, which allows a whole row to be published.")
    if (most := record["data"].get("rows_per_person", 1)) > 1:
        warnings.append(f"Epsilon is for one row, and one person has up to {most} training rows.")
    return warnings
