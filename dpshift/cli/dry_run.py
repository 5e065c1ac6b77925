"""`--dry_run`: what a study would do, with nothing written."""

import collections
import re

import jax

from dpshift.cli import progress
from dpshift.cli.report import aligned
from dpshift.privacy.guarantee import unit_name
from dpshift.report.parts import epsilon_text
from dpshift.studies import timing
from dpshift.studies.plan import PreparedStudy
from dpshift.studies.shift.run import ShiftRun


def show(study: PreparedStudy, stack_size: int | None) -> None:
    """Prints a study's runs with their epsilons, and an estimate of its time on this machine."""
    config, runs = study.record["config"], study.first_runs
    print(
        f"{config['study']} on {study.record['data']['name']}: {progress.planned(study)}",
        flush=True,
    )
    networks = [run.source for run in runs if isinstance(run.source, ShiftRun)]
    if plans := collections.Counter(map(_plan_row, networks)):
        searched = ["Whole search"] * (config["tuning"] == "private")
        header = ("Training set", "Method", "Batch", "Steps", "Sigma", "Epsilon", *searched, "Runs")
        print(*aligned([header, *((*row, str(count)) for row, count in plans.items())]), sep="\n")
    others = (re.sub(r", seed \d+$", "", run.label) for run in runs if run.source is None)
    for label, count in collections.Counter(others).items():
        print(f"  {label}: {count} {'run' if count == 1 else 'runs'}")
    person = config["data"]["unit"] or "person" if "persons" in study.record["data"] else None
    named = (run.plan.protected for run in networks if run.plan.noise_multiplier)
    unit = " or ".join(sorted(set(named))) or unit_name(person)
    print(f"Epsilon is for one run, at delta {config['delta']:g} ({unit}, add/remove).", flush=True)
    print(f"Estimated time on this machine: {_duration(timing.seconds(runs, stack_size))}.")
    if len(runs) < len(study.runs):
        print("That is for the first round.")
    if (devices := jax.device_count()) > 1:
        print(f"That is on one of its {devices} devices.")
    if networks and config["train"]["patience"]:
        print("That is for all planned epochs; early stopping may shorten it.")
    if config["features"]["model"]:
        print("Pretrained features that are not cached yet come on top.")


def _plan_row(run: ShiftRun) -> tuple[str, ...]:
    plan, guarantee = run.point.nominal_plan, run.plan.guarantee()
    epsilon = epsilon_text(guarantee.epsilon)
    epsilon += "" if guarantee.accountant == "none" else f" by {guarantee.accountant}"
    sizes = (f"{plan.batch_size:g}", f"{plan.steps:,}", f"{plan.noise_multiplier:.4g}")
    trial, searched = run.point.trial, run.config.tuning == "private"
    whole = trial and f"{epsilon_text(trial.search.guarantee.epsilon)} by {trial.search.way}"
    return run.scenario.name, run.name, *sizes, epsilon, *[whole or ""] * searched


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"about {float(f'{seconds / size:.2g}'):,g} {unit}"
    return f"about {max(float(f'{seconds:.1g}'), 2):g} seconds"
