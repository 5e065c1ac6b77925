"""News of slow work, for whoever listens to the `dpshift` logger."""

import logging
from time import monotonic

LOGGER = logging.getLogger("dpshift")
_SECONDS = 10


class ProgressLog:
    """Logs the share of `total` that is done, now and then."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._shown = title, max(total, 1), monotonic()

    def show(self, done: int) -> None:
        if (now := monotonic()) - self._shown >= _SECONDS:
            self._shown = now
            LOGGER.info("%s: %.0f%%", self._title, 100 * done / self._total)
