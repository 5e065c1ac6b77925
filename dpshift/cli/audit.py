"""`dpshift audit`: attacks on dpshift's own mechanisms, beside what they claim."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from absl import flags

from dpshift import checks
from dpshift.audit import run_audit
from dpshift.audit.catalogue import MECHANISMS
from dpshift.cli import arguments, progress

_USAGE = "audit [NAME ...] [--quick] [--trials N] [--seed N]"
_ABOUT = """
Runs each mechanism on made-up neighbouring datasets, and bounds its epsilon from below. It reads
none of your data. The exit status is 1 if a claim is refuted. Without a NAME it audits them all:
"""


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    about = "take few trials: about 2 minutes in place of 10"
    flags.DEFINE_boolean("quick", False, about, flag_values=values)
    about = "on each neighbour; it raises a slow mechanism's number only if that is named"
    flags.DEFINE_string("trials", None, about, flag_values=values)
    about = "the same seed gives the same table (default 0)"
    flags.DEFINE_string("seed", "0", about, flag_values=values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values), _ABOUT, sep="\n")
        for name, entry in MECHANISMS.items():
            print(f"  {name:20}{entry.about}{' (slow)' if entry.is_slow else ''}")
        return
    names = arguments.parse(command, values, argv, positional=len(argv))
    trials, seed = checks.parse_number(values.trials), checks.parse_number(values.seed)
    with _showing_each() as show:
        report = run_audit(
            names or None, quick=values.quick, trials=trials, seed=seed, on_progress=show
        )
    print(report)
    if report.is_refuted:
        sys.exit(1)


@contextlib.contextmanager
def _showing_each() -> Iterator[Callable[[str, float], None]]:
    """One bar after another, since trials differ too much in cost to share an estimate."""
    bars: dict[str, Callable[[str, float], None]] = {}
    with contextlib.ExitStack() as current:

        def show(name: str, share: float) -> None:
            if name not in bars:
                current.close()
                bars[name] = current.enter_context(progress.showing("audit"))
            bars[name](name, share)

        yield show
