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


class _Counts:
    """Words the share that is done and the time that is left, as a format of tqdm's."""

    def __init__(self) -> None:
        self._first_share = self._first_time = 0.0

    def __call__(self, share: float, now: float) -> str:
        from tqdm import tqdm

        # Features and compilation come before the first step, and would foretell days.
        if not (share and self._first_share):
            self._first_share, self._first_time = share, now
        if (done := share - self._first_share) < 0.01:
            return _SPENT
        left = (now - self._first_time) * max(1 - share, 0) / done
        return f"{_SPENT}, {tqdm.format_interval(left)} left"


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

    counts = _Counts()
    if sys.stderr.isatty():

        def layout(share: float) -> str:
            return f"{title} |{{bar:20}}| {counts(share, monotonic())}{{postfix}}"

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
        words = counts(share, now := monotonic())
        if now - logged >= _LOG_SECONDS:
            logged = now
            line = tqdm.format_meter(min(share, 1), 1, now - start, bar_format=words)
            print(f"{title}: {line} ({label})", file=sys.stderr, flush=True)

    yield log
