"""Progress with the time remaining, on standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpshift.studies.plan import PreparedStudy

_LOG_SECONDS = 30
_SPENT = "{percentage:3.0f}% {elapsed} spent"


def _counts(share: float) -> str:
    # The first steps are mostly compilation, and would foretell days.
    return _SPENT + (", {remaining} left" if share >= 0.01 else "")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal it takes the place of a bar, which is drawn again below it.
        start = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(start + record.getMessage(), file=sys.stderr, flush=True)


def show_log() -> None:
    """Prints the library's log: its messages on downloads, caches and slow features."""
    logger = logging.getLogger("dpshift")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)


def planned(study: "PreparedStudy") -> str:
    """How many runs a study makes, in words."""
    first, most = study.first_runs, study.record["most_seeds"]
    if len(first) == len(study.runs):
        return f"{len(first):,} runs"
    has_more_seeds = most > len({run.key.seed for run in first})
    return f"{len(first):,} runs, then more as needed" + f", up to {most} seeds" * has_more_seeds


@contextlib.contextmanager
def showing(title: str) -> Iterator[Callable[[str, float], None]]:
    """Yields a callback that draws a bar on a terminal, and writes an occasional line to a log."""
    from tqdm import tqdm  # slow to import

    if sys.stderr.isatty():

        def layout(share: float) -> str:
            return f"{title} |{{bar:20}}| {_counts(share)}{{postfix}}"

        with tqdm(total=1.0, bar_format=layout(0), leave=False, smoothing=0, miniters=0) as bar:

            def draw(label: str, share: float) -> None:
                if share == 0 < bar.n:  # a study's next round
                    bar.reset()
                bar.bar_format = layout(share)
                bar.set_postfix_str(label, refresh=False)
                bar.update(min(share, 1) - bar.n)

            yield draw
        return

    start = logged = monotonic()
    last = 0.0

    def log(label: str, share: float) -> None:
        nonlocal start, logged, last
        start, last = monotonic() if share == 0 < last else start, share
        if (now := monotonic()) - logged >= _LOG_SECONDS:
            logged = now
            counts = tqdm.format_meter(min(share, 1), 1, now - start, bar_format=_counts(share))
            print(f"{title}: {counts} ({label})", file=sys.stderr, flush=True)

    yield log
