import jax
import numpy as np
import pytest

import dpshift
from dpshift.audit import fits, launch
from dpshift.audit.catalogue import MECHANISMS
from dpshift.audit.report import AuditBound, AuditReport, Finding
from dpshift.audit.target import gaussian_target
from dpshift.cli import main
from dpshift.privacy.guarantee import Guarantee

FINDING = Finding(
    "made-up",
    1000,
    Guarantee(1.23411, 1e-5, "PLD"),
    AuditBound(1.23411, 0.9999, 5.0, 1e-5, "one"),
    AuditBound(0.5, 0.4, 4.0, None, "other"),
)


@pytest.fixture
def launched(monkeypatch):
    """Each audit's trials and risk, without running it."""
    found = {}

    def note(name, count, seed, risk, on_progress):
        found[name] = (count, risk)
        return FINDING

    monkeypatch.setattr(launch, "audit_named", note)
    return found


def test_one_gaussian_step_s_bound_is_between_half_its_claim_and_the_claim(capsys):
    assert main.run(["audit", "gaussian", "--quick"]) == 0
    printed = capsys.readouterr().out
    name, trials, claimed, lower, *_ = printed.splitlines()[2].split()
    assert (name, trials, claimed) == ("gaussian", "100,000", "4.378")
    assert float(claimed) / 2 <= float(lower) < float(claimed)
    for phrase in ("not refuted", "1e-05", "one row", "add/remove", "99% conf", "never prove"):
        assert phrase in " ".join(printed.split())


def test_a_refuted_claim_is_named_and_sets_the_exit_status(plant, capsys):
    plant("unbounded_person")
    assert main.run(["audit", "featurizer", "--trials", "20"]) == 1
    assert "featurizer: the attack 'likelihood ratio' refutes" in capsys.readouterr().out


def test_the_seed_decides_the_report(monkeypatch):
    def game(key, has_canary):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return {"shift": rng.normal(has_canary, 1, 500)}

    monkeypatch.setattr(fits, "featurizer", lambda: gaussian_target(FINDING.guarantee, game))
    first, again, other = (dpshift.run_audit("featurizer", trials=500, seed=s) for s in (1, 1, 2))
    assert first == again
    assert first.findings != other.findings


def test_claims_are_rounded_up_and_lower_bounds_down():
    row = str(AuditReport({"made-up": FINDING}, 0.99, 0)).splitlines()[2].split()
    assert row[:5] == ["made-up", "1,000", "1.235", "0.999", "5.000"]


def test_the_risk_of_a_false_alarm_is_shared_among_the_mechanisms(launched):
    report = dpshift.run_audit()
    assert list(report.findings) == list(MECHANISMS)
    assert sum(risk for _, risk in launched.values()) == pytest.approx(1 - report.confidence)


def test_many_trials_reach_a_slow_mechanism_only_if_it_is_named(launched):
    dpshift.run_audit(trials=10**6)
    assert (launched["chunked"][0], launched["margin"][0]) == (10**6, MECHANISMS["margin"].trials)
    assert list(dpshift.run_audit(["margin", "margin"], trials=10**6).findings) == ["margin"]
    assert launched["margin"][0] == 10**6


def test_help_lists_every_mechanism(capsys):
    assert main.run(["audit", "--help"]) == 0
    assert {*MECHANISMS, "--quick", "--trials", "--seed"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gausian", "unknown mechanism 'gausian'; choose from gaussian, "),
        ("--trials 0", "trials must be a whole number, from 1 to 10,000,000, not 0"),
        ("--trials many", "trials must be a whole number"),
        ("--seed -1", "seed must be a whole number, at least 0"),
        ("--fast", "see `dpshift audit --help`"),
    ],
)
def test_bad_input_gets_one_line_before_any_trial(launched, capsys, arguments, message):
    assert main.run(["audit", "margin", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not launched


@pytest.mark.parametrize("names", [[], 3, [None]])
def test_python_refuses_what_is_no_list_of_names(names):
    with pytest.raises(dpshift.DpshiftError, match="mechanism"):
        dpshift.run_audit(names)
