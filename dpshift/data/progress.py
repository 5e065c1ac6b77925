"""Progress messages for slow work, sent to the `dpshift` logger."""

import logging
from time import monotonic

LOGGER = logging.getLogger("dpshift")
_SECONDS = 10


class ProgressLog:
    """Logs the share of `total` that is done, at most every ten seconds."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._shown = title, max(total, 1), monotonic()

    def show(self, done: int) -> None:
        """Logs the share if a message is due."""
        if (now := monotonic()) - self._shown >= _SECONDS:
            self._shown = now
            LOGGER.info("%s: %.0f%%", self._title, 100 * done / self._total)
