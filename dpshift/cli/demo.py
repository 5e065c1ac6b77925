"""`dpshift demo`: all four studies on the digits, in one report."""

import sys
from pathlib import Path

from dpshift.checks import DpshiftError
from dpshift.cli import compile_cache, progress, report
from dpshift.cli.arguments import Arguments, Command, Flag

_EVERY_METHOD = {
    "methods": "erm,sl,adaptive_margin",
    "adaptive_margin.epsilons": "4",
    "max_seeds": 4,
}
_SETTINGS = {
    "covariate": _EVERY_METHOD,
    "label": _EVERY_METHOD,
    # Here each severity trains its own models.
    "subpopulation": _EVERY_METHOD | {"shift.severities": "3,5"},
    "margin": {},
}
_FLAGS = (
    Flag(
        "out",
        "the folder for results and the report (default dpshift-demo)",
        default="dpshift-demo",
    ),
)


def _run(args: Arguments) -> None:
    args.require("out")

    from dpshift.report import page
    from dpshift.studies import journal, plan
    from dpshift.studies.run import execute

    compile_cache.enable()
    folder = Path(args.out).expanduser()
    if journal.holds_a_study(folder):
        raise DpshiftError(f"{folder} holds another study's results; choose another folder")
    for path in (folder, *(folder / name for name in _SETTINGS)):
        page.refuse_foreign(path)
    studies = {
        name: plan.prepare({"study": name} | settings, folder / name)
        for name, settings in _SETTINGS.items()
    }
    for number, (name, study) in enumerate(studies.items(), start=1):
        print(f"[{number}/{len(studies)}] {name}: {progress.planned(study)}", file=sys.stderr)
        with progress.showing(name) as on_progress:
            execute(study, on_progress)
    report.publish([folder])


COMMAND = Command("demo [--out DIR]", _FLAGS, _run)
