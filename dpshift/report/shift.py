"""What a report says about a shift study."""

import dataclasses
import functools
import math

import pandas as pd

from dpshift.report import figures, tables
from dpshift.report.parts import Parts, Table, epsilon_text, privacy_cells, terms
from dpshift.report.tables import ERM, Estimate, Method
from dpshift.studies import selection
from dpshift.studies.metrics import METRICS
from dpshift.studies.store import Results

_DIFFERENCES = ("gain", "fit_lost", "delta_g")
_FEW_ROWS = 200
_OVER_GROUPS = {
    "train_weighted": "train-weighted",
    "group_mean": "group mean",
    "worst_group": "worst group",
}
_GAIN = (
    "ERM is ordinary training and SL is DP-SGD. Gain is SL's {0} minus ERM's. "
    "Delta_G also rises when SL merely fits worse, so alone it does not show robustness."
)
_MARGIN = (
    "The adaptive-margin classifier is set against ERM in the same way. It scales and whitens its "
    "inputs and has its own optimiser, so its Gain is not the effect of privacy alone."
)
_TUNED = "Each method's settings were chosen by validation {0}; epsilon does not cover that search."


def title(results: Results) -> str:
    record = results.record
    return f"{results.study.capitalize()} shift on {record['data']['name']} ({record['model']})"


def warnings(results: Results) -> list[str]:
    """Those that only these studies have."""
    table, found = results.table, []
    if left_out := tables.unfinished_folds(table):
        kept = [name for name in table.scenario.unique() if name not in left_out]
        found.append(f"{left_out[0]} is unfinished, so scores are of {', '.join(kept)} alone.")
    natural = table[(table.origin == "natural") & (table.metric == results.metric)]
    sizes = natural.groupby("shift")["count"].min()
    if (sizes < _FEW_ROWS).any():
        found.append(
            f"{sizes.idxmin()} has only {sizes.min()} rows. Its score is rough, and weighs as "
            "much as any other shifted set's."
        )
    tests = results.selected.query("split == 'test'")
    undefined = tests[(tests.group != "") & tests.value.isna()]
    if len(undefined):
        first = undefined.iloc[0]
        found.append(
            "The worst group reads n/a where any group's score is undefined, as for "
            f"{first.group} in test set {first['shift']}, which has {first['count']} rows."
        )
    return found


def parts(results: Results) -> Parts:
    left_out = tables.unfinished_folds(results.table)
    selected, grid = (t[~t.scenario.isin(left_out)] for t in (results.selected, results.table))
    study = _Study(selected, results.metric, grid)
    details = [study.gap_table(method) for method in study.private or study.methods]
    if study.has_groups:
        details += [study.group_table(method) for method in study.methods]
    stored = [metric for metric in study.table.metric.unique() if metric in METRICS]
    details += map(study.test_set_table, stored)
    if study.is_tuned:
        details.append(study.settings_table())
    return study.summary(), study.plots(), details


def _name(method: Method) -> str:
    if method.name == "sl":
        return f"SL, sigma {method.level:g}"
    return "ERM" if method == ERM else "Adaptive margin"


@dataclasses.dataclass(frozen=True)
class _Study:
    """`table` holds the chosen settings' rows, and `grid` everyone's."""

    table: pd.DataFrame
    metric: str
    grid: pd.DataFrame

    @property
    def score(self) -> str:
        return METRICS[self.metric].label

    @functools.cached_property
    def private(self) -> list[Method]:
        return tables.private_methods(self.table)

    @property
    def methods(self) -> list[Method]:
        return [ERM, *self.private] if (self.table.method == "erm").any() else self.private

    @property
    def worst(self) -> str:
        return f"worst_group_{self.metric}"

    @property
    def has_groups(self) -> bool:
        return bool((self.tests.metric == self.worst).any())

    @property
    def is_tuned(self) -> bool:
        return len(self.grid) > len(self.table)

    @functools.cached_property
    def tests(self) -> pd.DataFrame:
        return self.table[self.table.split == "test"]

    @functools.cached_property
    def is_natural(self) -> bool:
        """Natural shifts have names, and no order of severity."""
        return bool(self.tests.origin.isin(["natural", "held out"]).all())

    @functools.cached_property
    def levels(self) -> dict[int, str]:
        names = self.tests.groupby("severity")["shift"].first()
        return {
            int(s): (name if self.is_natural else str(s)) if s else "none"
            for s, name in names.items()
        }

    @property
    def level_header(self) -> str:
        return "Shift" if self.is_natural else "Severity"

    def label(self, method: Method) -> str:
        if method == ERM:
            return "ERM"
        epsilon, tv = privacy_cells(tables.runs_of(self.table, method))
        return f"{_name(method)}: epsilon {epsilon}, TV {tv}"

    def plots(self) -> dict[str, str]:
        def curve(method: Method, metric: str) -> dict[float, Estimate]:
            frame = tables.by_severity(tables.runs_of(self.table, method), metric)
            return {severity: row["test"] for severity, row in tables.over_seeds(frame).items()}

        def plot(
            label: str, curves: dict[Method, dict[float, Estimate]], names: dict[int, str]
        ) -> str:
            erm, private = curves.pop(ERM, {}), {self.label(m): c for m, c in curves.items()}
            if self.is_natural:
                return figures.by_category(label, names, erm, private)
            return figures.against_severity(label, erm, private)

        shown = {f"Test {self.score}": self.metric}
        shown |= {f"Worst-group test {self.score}": self.worst} if self.has_groups else {}
        plots = {
            f"{label} against shift": plot(
                label, {m: curve(m, metric) for m in self.methods}, self.levels
            )
            for label, metric in shown.items()
            if len(self.levels) > 1 or not self.has_groups
        }
        if not plots:
            groups = dict(enumerate(self.tests.group[self.tests.group != ""].unique()))
            curves = {method: self._by_group(method, groups) for method in self.methods}
            plots[f"Test {self.score} by group"] = plot(f"Test {self.score}", curves, groups)
        return plots

    def _by_group(self, method: Method, groups: dict[int, str]) -> dict[float, Estimate]:
        runs = tables.runs_of(self.tests[self.tests.metric == f"group_{self.metric}"], method)
        return {n: tables.seed_estimate(runs[runs.group == name]) for n, name in groups.items()}

    def summary(self) -> Table:
        severities = [severity for severity in self.levels if severity]
        compared = severities or [0]
        header = [
            "Method",
            "Epsilon",
            "TV",
            *(["No shift", "Shifted"] if severities else ["All rows"]),
        ]
        header += [*(["Worst group"] if self.has_groups else []), "Gain", "Delta_G"]
        rows = []
        for method in self.methods:
            test, gaps = (
                "erm_test" if method == ERM else "sl_test",
                tables.gaps(self.table, method, self.metric),
            )
            shifted = tables.pooled(gaps, compared)
            cells = [tables.pooled(gaps, [0])[test]] if severities else []
            cells.append(shifted[test])
            if self.has_groups:
                cells.append(
                    tables.pooled(tables.gaps(self.table, method, self.worst), compared)[test]
                )
            gains = ["" if method == ERM else shifted[c].text(True) for c in ("gain", "delta_g")]
            privacy = privacy_cells(tables.runs_of(self.table, method))
            rows.append((_name(method), *privacy, *(cell.text() for cell in cells), *gains))
        caption = f"Test {self.score}"
        if severities:
            subject = (
                "shifted and worst group are means over"
                if self.has_groups
                else "shifted is the mean of"
            )
            names = ", ".join(self.levels[severity] for severity in severities)
            caption += f"; {subject} {'' if self.is_natural else 'severities '}{names}"
        notes = [_GAIN.format(f"{'shifted' if severities else 'overall'} {self.score}")]
        notes += [_MARGIN] if any(m.name == "adaptive_margin" for m in self.methods) else []
        notes += [_TUNED.format(self.score)] if self.is_tuned else []
        return Table(caption, tuple(header), rows, (*notes, *terms(self.table, "private run")))

    def gap_table(self, method: Method) -> Table:
        gaps = tables.gaps(self.table, method, self.metric)
        rows = [
            (
                self.levels[severity],
                *(row[column].text(column in _DIFFERENCES) for column in tables.GAP_COLUMNS),
                str(row["gain"].seeds),
            )
            for severity, row in tables.over_seeds(gaps).items()
        ]
        short = "Margin" if method.name == "adaptive_margin" else "SL"
        scores = [f"{who} {split}" for who in ("ERM", short) for split in ("train", "test")]
        header = (self.level_header, *scores, "Gain", "Fit lost", "Delta_G", "Seeds")
        return Table(self.label(method), header, rows)

    def group_table(self, method: Method) -> Table:
        runs, names = tables.runs_of(self.table, method), {self.metric: "all rows"}
        names |= {f"{kind}_{self.metric}": name for kind, name in _OVER_GROUPS.items()}
        stored = [metric for metric in names if (runs.metric == metric).any()]
        frame = pd.DataFrame({names[m]: tables.by_severity(runs, m).test for m in stored})
        rows = [
            (self.levels[severity], *(estimate.text() for estimate in row.values()))
            for severity, row in tables.over_seeds(frame).items()
        ]
        caption = f"Test {self.score} over groups. {self.label(method)}"
        return Table(caption, (self.level_header, *frame.columns), rows, is_detail=True)

    def test_set_table(self, metric: str) -> Table:
        tests = self.tests[self.tests.metric.isin([metric, f"group_{metric}"])]
        has_folds = tests.groupby(["shift", "severity"]).scenario.nunique().max() > 1
        rows = []
        keys = ["scenario", "shift", "severity", "group", "origin"]
        for (scenario, shift, severity, group, origin), runs in tests.groupby(keys, sort=False):
            cells = [Estimate.of(tables.runs_of(runs, m).value).text() for m in self.methods]
            name = (f"{scenario}, " if has_folds else "") + shift + (f": {group}" if group else "")
            level = () if self.is_natural else (self.levels[severity],)
            rows.append((name, *level, origin, f"{runs['count'].iloc[0]:,}", *cells))
        level = () if self.is_natural else ("Severity",)
        header = ("Test set", *level, "Origin", "Rows", *map(self.label, self.methods))
        label = METRICS[metric].label
        return Table(
            f"{label[0].upper()}{label[1:]} on each test set", header, rows, is_detail=True
        )

    def settings_table(self) -> Table:
        rows = []
        scores = self.table[(self.table.split == "validation") & (self.table.metric == self.metric)]
        for method in self.methods:
            tried = tables.runs_of(self.grid, method)
            for scenario, runs in tables.runs_of(scores, method).groupby("scenario", sort=False):
                settings = runs[selection.SETTINGS].iloc[0]
                rivals = tried.loc[tried.scenario == scenario, selection.SETTINGS].drop_duplicates()
                cells = [f"{value:g}" if math.isfinite(value) else "none" for value in settings]
                privacy, score = epsilon_text(runs.epsilon.max()), Estimate.of(runs.value).text()
                rows.append((_name(method), scenario, *cells, str(len(rivals)), score, privacy))
        header = ("Method", "Training set", "Learning rate", "Batch size", "Clip norm", "Tried")
        outcome = (f"Validation {self.score}", "Epsilon")
        return Table("Chosen settings", header + outcome, rows, is_detail=True)
