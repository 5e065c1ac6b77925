"""The audit of several mechanisms, at one level of confidence for them all."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from dpshift import checks
from dpshift.audit.catalogue import MECHANISMS
from dpshift.audit.report import AuditReport
from dpshift.checks import DpshiftError

CONFIDENCE = 0.99
_MOST_TRIALS = 10**7  # every score is held in memory
_FEW_TRIALS = 25  # about the least in which a slow mechanism can fail


def run_audit(
    names: str | Iterable[str] | None = None,
    *,
    quick: bool = False,
    trials: int | None = None,
    seed: int = 0,
    on_progress: Callable[[str, float], None] | None = None,
) -> AuditReport:
    """Attacks dpshift's own mechanisms, and bounds their epsilon from below.

    Each mechanism runs many times on two made-up neighbouring datasets; none of your data is read.
    All the lower bounds of one call hold together with 99% confidence. A bound above the claimed
    epsilon refutes the claim. An audit can never prove one, since a stronger attack may exist.

    Args:
      names: one mechanism or several, as `dpshift audit --help` lists them; by default all.
      quick: whether to take few trials, and leave out the slowest mechanisms unless they are named.
      trials: how many to score on each neighbour; by default each mechanism has its own number.
        A slow mechanism's number is raised only if that mechanism is named.
      seed: the same seed gives the same report, except for the two mechanisms with secret keys.
      on_progress: called with a mechanism's name and the share of its trials that are done.

    Returns:
      An `AuditReport` with the finding for each mechanism. Print it for a table.

    Raises:
      DpshiftError: if a name is unknown, or `trials` or `seed` is out of range.

    Example:
      >>> import dpshift
      >>> report = dpshift.run_audit("featurizer", trials=20)
      >>> report.is_refuted
      False
      >>> report.findings["featurizer"].verdict
      'not refuted'
    """
    counts = _trial_counts(names, quick, trials)
    seed = checks.integer("seed", seed, at_least=0)
    from dpshift.audit import launch  # slow to import

    risk, report = (1 - CONFIDENCE) / len(counts), on_progress or (lambda name, share: None)
    findings = {
        name: launch.audit_named(name, count, seed, risk, functools.partial(report, name))
        for name, count in counts.items()
    }
    return AuditReport(findings, CONFIDENCE, seed)


def _trial_counts(names: Any, quick: bool, trials: int | None) -> dict[str, int]:
    """The number of trials on each neighbour, by the name of each mechanism to audit."""
    if trials is not None:
        trials = checks.integer("trials", trials, at_least=1, at_most=_MOST_TRIALS)
    if names is None:
        chosen = [name for name, entry in MECHANISMS.items() if entry.quick_trials or not quick]
    else:
        is_many = isinstance(names, Iterable) and not isinstance(names, str)
        chosen = [
            checks.one_of("mechanism", n, MECHANISMS) for n in (names if is_many else [names])
        ]
    if not chosen:
        raise DpshiftError("names is empty; name a mechanism, or leave it out to audit them all")

    def count(name: str) -> int:
        entry = MECHANISMS[name]
        usual = (entry.quick_trials or _FEW_TRIALS) if quick else entry.trials
        if trials is None:
            return usual
        return min(trials, usual) if entry.is_slow and names is None else trials

    return {name: count(name) for name in chosen}
