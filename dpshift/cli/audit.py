"""`dpshift audit`: attacks on dpshift's own mechanisms, beside what they claim."""

import contextlib
from collections.abc import Callable, Iterator

from dpshift import checks
from dpshift.audit import run_audit
from dpshift.audit.catalogue import MECHANISMS
from dpshift.cli import progress
from dpshift.cli.arguments import Arguments, Command, Flag

_USAGE = "audit [NAME ...] [--quick] [--trials N] [--seed N]"
_FLAGS = (
    Flag("quick", "take few trials: about 2 minutes in place of 10", "switch"),
    Flag("trials", "on each neighbour; it raises a slow mechanism's number only if that is named"),
    Flag("seed", "the same seed gives the same table (default 0)", default="0"),
)
_ABOUT = """\
Runs each mechanism on made-up neighbouring datasets, and bounds its epsilon from below. It reads
none of your data. The exit status is 1 if a claim is refuted. Without a NAME it audits them all:
"""


def _run(args: Arguments) -> int:
    trials, seed = checks.parse_number(args.trials), checks.parse_number(args.seed)
    with _showing_each() as show:
        report = run_audit(
            args.positional or None, quick=args.quick, trials=trials, seed=seed, on_progress=show
        )
    print(report)
    return 1 if report.is_refuted else 0


def _mechanisms_help() -> str:
    lines = (
        f"  {name:20}{entry.about}{' (slow)' if entry.is_slow else ''}"
        for name, entry in MECHANISMS.items()
    )
    return "\n".join([_ABOUT, *lines])


@contextlib.contextmanager
def _showing_each() -> Iterator[Callable[[str, float], None]]:
    """Shows a bar for each mechanism in turn: their trials differ too much in cost to share one."""
    bars: dict[str, Callable[[str, float], None]] = {}
    with contextlib.ExitStack() as current:

        def show(name: str, share: float) -> None:
            if name not in bars:
                current.close()
                bars[name] = current.enter_context(progress.showing("audit"))
            bars[name](name, share)

        yield show


COMMAND = Command(_USAGE, _FLAGS, _run, positional=None, more_help=_mechanisms_help)
