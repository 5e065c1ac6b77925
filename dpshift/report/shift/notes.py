"""What a reader must know beside a shift study's numbers."""

from dpshift.report.estimates import INTERVALS
from dpshift.report.parts import terms
from dpshift.report.shift.study import ERM, Method, Study, unfinished_folds
from dpshift.studies import metrics
from dpshift.studies.results import Results
from dpshift.studies.shift.methods import MARGIN

_FEW_ROWS = 200
_GAIN = (
    "ERM is ordinary training and SL is DP-SGD. Gain is a method's {0} minus ERM's. "
    "Delta_G also rises when it merely fits worse, so it does not show robustness."
)
_TUNED = {
    "free": "Each method's settings were chosen by validation {0}; epsilon does not cover that "
    "search.",
    "private": "Private methods chose their settings for each seed by a noisy validation {0}, and "
    "did not stop early. The others chose by its plain mean over the seeds.",
}
_BY_PERSON = (
    "Private methods weigh each person alike, while ERM and the scores weigh each row alike, and "
    "one person has up to {rows_per_person} training rows. Part of a Gain may come from that."
)
_ORACLE = (
    "Oracle selection: settings were chosen on each test set by its own score, which flatters "
    "larger grids. The verdicts, effective robustness and the TV table use validation rows' choice."
)
_BY_PART = {
    MARGIN: "The adaptive-margin classifier scales and whitens its inputs and has its own "
    "optimiser, so its Gain is not the effect of privacy alone.",
    "noise_only": "Noise only adds SL's noise to unclipped gradients, which gives no privacy.",
}
_NOT_COVERED = {
    "dp_is_sgd": "DP-IS-SGD is accounted at its smallest group's sampling rate. It reads the "
    "sizes of the groups, which epsilon does not cover.",
    "last_layer": "Last-layer retraining fits validation rows without noise, and gives them no "
    "privacy.",
    "label_shift": "Label-shift correction learns a calibration and the source class shares from "
    "validation rows, and new shares from unlabelled test rows. Epsilon covers neither.",
}
_REMEDIES = {
    "covariate": "--config.methods=erm,sl,augmented",
    "label": "--config.corrections=label_shift",
    "subpopulation": "--config.methods=erm,sl,dp_is_sgd or --config.corrections=last_layer",
}


def not_covered(method: Method) -> str:
    """What this method reads outside its epsilon, beyond what every run does."""
    return " ".join(_NOT_COVERED[part] for part in method.name.split("+") if part in _NOT_COVERED)


def is_tuned(results: Results) -> bool:
    return len(results.validated) < len(results.table)


def under_summary(study: Study) -> tuple[str, ...]:
    results = study.results
    notes = [_GAIN.format(f"{'shifted' if study.severities else 'overall'} {study.score}")]
    notes += [INTERVALS] if study.table.seed.nunique() > 1 else []
    used = {part for method in study.methods for part in method.name.split("+")}
    notes += [note for part, note in (_BY_PART | _NOT_COVERED).items() if part in used]
    if is_tuned(results) and results.selection == "validation":
        notes.append(_TUNED[results.tuning].format(metrics.label_of(results.verdict_metric)))
    if "persons" in (data := results.record["data"]) and data["rows_per_person"] > 1:
        notes.append(_BY_PERSON.format(**data))
    notes += terms(study.table, "private run")
    if study.runs(ERM).tv_replace_one.max() <= 0.999:
        notes.append("ERM's TV is below 1 only because so short a run may never draw a given row.")
    is_known = study.corruptions or (results.study != "covariate" and study.metric != "pearson_r")
    if is_known and not any(method.kind == "remedies" for method in study.methods):
        notes.append(f"For a remedy to {results.study} shift, try {_REMEDIES[results.study]}.")
    return tuple(notes)


def warnings(results: Results) -> list[str]:
    """Those that only these studies have."""
    table, found = results.table, [_ORACLE] if results.selection == "oracle" else []
    if left_out := unfinished_folds(results):
        kept = [name for name in table.scenario.unique() if name not in left_out]
        found.append(f"{left_out[0]} is unfinished, so scores are of {', '.join(kept)} alone.")
    shown = results.selected[results.selected.step.isna()]
    if results.is_complete and shown.groupby("method").seed.agg(frozenset).nunique() > 1:
        found.append(
            "The chosen settings ran on different seeds. A score is over a method's own seeds, "
            "and a difference over those that it shares with ERM."
        )
    if lost := sorted(set(table.method[table.step.isna()].unique()) - set(shown.method.unique())):
        found.append(
            f"{', '.join(lost)} ran only at settings that were not chosen, and is left out."
        )
    natural = table[(table.origin == "natural") & (table.metric == results.metric)]
    sizes = natural.groupby("shift")["count"].min()
    if (sizes < _FEW_ROWS).any():
        found.append(
            f"{sizes.idxmin()} has only {sizes.min()} rows. Its score is rough, and weighs as "
            "much as any other shifted set's."
        )
    groups = results.selected.query(f"split == 'test' and metric == 'group_{results.metric}'")
    if len(undefined := groups[groups.value.isna()]):
        first = undefined.iloc[0]
        found.append(
            "The worst group reads n/a where any group's score is undefined, as for "
            f"{first.group} in test set {first['shift']}, which has {first['count']} rows."
        )
    return found
