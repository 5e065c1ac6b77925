"""Attacks on dpshift's own mechanisms, and the lower bounds on epsilon that they give."""

from dpshift.audit.run import run_audit as run_audit
