"""Attacks on dpshift's own mechanisms, and the lower bounds on epsilon that they give.

Each mechanism in `catalogue` is set up as an `AuditTarget`: its claims, and games in which it runs
with or without a canary. `estimator` turns the games' scores into bounds, and `report` prints them.
"""

from dpshift.audit.run import run_audit as run_audit
