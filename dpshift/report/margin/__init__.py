"""What a report says about each experiment of the margin study."""

from dpshift.report.margin import accuracy, comparison, outliers, planted
from dpshift.report.parts import Parts
from dpshift.studies.store import Results

_EXPERIMENTS = {
    "accuracy": ("Adaptive margin on {name} ({model})", accuracy.parts),
    "outliers": ("Margin after removing outliers, on {name}", outliers.parts),
    "planted": ("Adaptive margin on planted data", planted.parts),
    "comparison": ("Private linear classifiers compared", comparison.parts),
}


def _experiment(results: Results) -> str:
    """Folders that are older than the setting hold the only experiment there was."""
    return results.record["config"].get("margin", {}).get("experiment", "accuracy")


def title(results: Results) -> str:
    template, record = _EXPERIMENTS[_experiment(results)][0], results.record
    return template.format(name=record["data"]["name"], model=record["model"])


def warnings(results: Results) -> list[str]:
    """Those that only this study has."""
    return comparison.warnings(results) if _experiment(results) == "comparison" else []


def parts(results: Results) -> Parts:
    return _EXPERIMENTS[_experiment(results)][1](results)
