"""A file that adds up the fits on the same people, and refuses one that would pass a set total.

Fits compose in Gaussian DP, even where each is chosen after the last was seen, as long as the most
that their mu and their thresholds' delta may add up to is fixed beforehand. The total fixes both.
"""

import dataclasses
import datetime
import json
import math
from pathlib import Path
from typing import NamedTuple, Self

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee, rounded_up
from dpshift.release import model_files
from dpshift.storage import files

FORMAT, FORMAT_VERSION = "dpshift ledger", 1
THRESHOLDS = 0.1  # the part of delta that is kept for the thresholds of all the fits


def noise_mu(epsilon: float, delta: float) -> float:
    """Returns the Gaussian-DP budget that is left beside the thresholds' part of `delta`."""
    return gaussian_mu(epsilon, (1 - THRESHOLDS) * delta)


class LedgerEntry(NamedTuple):
    """One fit: what it predicts, when it began, its mu, and the delta of its thresholds."""

    label: str
    time: str
    mu: float
    threshold_delta: float


@dataclasses.dataclass(frozen=True)
class LedgerFile:
    """The `total` that all fits together may reach, and the `fits` so far. It holds no row."""

    total: Guarantee
    fits: tuple[LedgerEntry, ...] = ()

    @property
    def mu(self) -> float:
        """That of all the fits together."""
        return math.hypot(*(fit.mu for fit in self.fits))

    @property
    def epsilon(self) -> float:
        """What the fits have used, at the total's delta."""
        return self._epsilon_of(self.mu)

    @property
    def epsilon_left(self) -> float:
        """The largest epsilon, to three digits, of one more fit at the total's delta."""
        most = noise_mu(self.total.epsilon, self.total.delta)
        epsilon = self._epsilon_of(math.sqrt(max(most**2 - self.mu**2, 0)))
        if epsilon < 1e-3 * self.total.epsilon:
            return 0.0
        step = 10 ** (math.floor(math.log10(epsilon)) - 2)
        return math.floor(epsilon / step - 1e-3) * step

    def _epsilon_of(self, mu: float) -> float:
        return gaussian_epsilon(mu, (1 - THRESHOLDS) * self.total.delta) if mu else 0.0

    def __str__(self) -> str:
        used = rounded_up(min(self.epsilon, self.total.epsilon), 3)
        return (
            f"{len(self.fits)} fit{'s' * (len(self.fits) != 1)} used epsilon = {used} of "
            f"{self.total.epsilon:g} at delta = {self.total.delta:g}, which leaves one fit of "
            f"epsilon {self.epsilon_left:.3g}"
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Opens a ledger, and refuses a file that is damaged or is something else."""
        if FORMAT.encode() not in (raw := path.read_bytes())[:100]:
            raise DpshiftError(f"{path} exists and is not a ledger; choose another name")
        with model_files.reporting_damage(path, FORMAT):
            record = json.loads(raw)
            version = checks.integer("format_version", record["format_version"], at_least=1)
        if version > FORMAT_VERSION:
            raise DpshiftError(f"{path} has format version {version}; upgrade dpshift to read it")
        with model_files.reporting_damage(path, FORMAT):
            total, fits = Guarantee(**record["total"]), [LedgerEntry(**f) for f in record["fits"]]
            noise_mu(total.epsilon, total.delta)
            for fit in fits:
                checks.number("mu", fit.mu, above=0)
                checks.number("threshold_delta", fit.threshold_delta, at_least=0)
        return cls(total, tuple(fits))

    def write(self, path: Path) -> None:
        """Replaces the file whole."""
        record = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "statement": str(self),
            "total": self.total.as_record(),
            "fits": [fit._asdict() for fit in self.fits],
        }
        files.write_text(path, json.dumps(record, indent=1) + "\n")


def charge(
    path: Path, total_epsilon: float | None, fit: Guarantee, label: str, threshold_delta: float
) -> LedgerFile:
    """Enters a fit before it begins, so that one that is cut short still counts.

    Args:
      path: the ledger. A new one takes the fit's delta and unit.
      total_epsilon: needed for a new ledger. It cannot be changed later.
      fit: the guarantee that the fit will have.
      label: what it predicts.
      threshold_delta: what its thresholds spend.

    Raises:
      DpshiftError: if the fit would pass the total, or has another unit. Nothing is then entered.
    """
    files.require_parent(path)
    if path.is_dir():
        raise DpshiftError(f"{path} is a folder; name the ledger's file")
    path = path.resolve()  # or a link would be replaced, and its target would miss this fit
    with files.locked(path):
        if path.exists():
            ledger = LedgerFile.read(path)
        elif total_epsilon is None:
            raise DpshiftError(f"there is no ledger {path}; give --total_epsilon to start one")
        else:
            ledger = LedgerFile(dataclasses.replace(fit, epsilon=float(total_epsilon)))
        total = ledger.total
        if total_epsilon not in (None, total.epsilon):
            raise DpshiftError(
                f"{path} has a total epsilon of {total.epsilon:g}, which cannot change; leave "
                "--total_epsilon out"
            )
        if total.unit.casefold() != fit.unit.casefold():
            raise DpshiftError(
                f"{path} protects {total.unit}, and this fit {fit.unit}; give the same --unit"
            )
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = LedgerEntry(label, now, noise_mu(fit.epsilon, fit.delta), threshold_delta)
        after = LedgerFile(total, (*ledger.fits, entry))
        if after.mu > noise_mu(total.epsilon, total.delta):
            raise DpshiftError(
                f"this fit would bring {path} to epsilon {rounded_up(after.epsilon, 3)}: {ledger}"
            )
        if math.fsum(f.threshold_delta for f in after.fits) > THRESHOLDS * total.delta * (1 + 1e-9):
            raise DpshiftError(f"{path} has no delta left for this fit; lower --delta")
        after.write(path)
    return after
