"""What a report says about each experiment of the margin study."""

from dpshift.report.margin import accuracy
from dpshift.report.parts import Parts
from dpshift.studies.store import Results


def title(results: Results) -> str:
    return f"Adaptive margin on {results.record['data']['name']} ({results.record['model']})"


def warnings(results: Results) -> list[str]:
    """Those that only this study has."""
    return []


def parts(results: Results) -> Parts:
    return accuracy.parts(results.table)
