import jax
import pytest

import dpshift
from dpshift.audit.sgd import attacks, probe, targets
from dpshift.privacy.onepass import gradients

_UNOPTIMISED = "jax_disable_most_optimizations"


@pytest.fixture
def short_run(monkeypatch):
    """A few thousand trials take less time than optimising their machine code would."""
    before = jax.config.values[_UNOPTIMISED]
    monkeypatch.setenv(_UNOPTIMISED.upper(), "1")
    jax.config.update(_UNOPTIMISED, True)
    yield
    jax.config.update(_UNOPTIMISED, before)


def audited(name, **options):
    return dpshift.run_audit(name, quick=True, **options).findings[name]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_probe_has_a_parameter_on_each_route(precision):
    loss, data = probe.example_loss(precision), attacks.blank_data(2)
    routes = dpshift.clipping_routes(loss, probe.parameters(), data, key=jax.random.key(0))
    assert routes == {"kernel": "dense", "bias": "vmap"}


def test_the_real_step_passes_the_audit_that_catches_the_bugs():
    found = audited("chunked")
    assert found.verdict == "not refuted"
    assert found.epsilon.claimed == targets.PLAN.guarantee().epsilon
    assert found.epsilon.lower > 0


def test_a_divisor_taken_from_the_drawn_batch_is_caught(plant):
    plant("drawn_divisor")
    found = audited("chunked")
    assert (found.verdict, found.second.attack) == ("REFUTED", "opposing gradients")


@pytest.mark.parametrize(
    ("bug", "trials", "attack"),
    [
        ("half_the_noise", 3072, "canary"),
        ("no_clipping", 1024, "canary"),
        ("reused_key", 1024, "difference of two steps"),
    ],
)
def test_a_planted_bug_is_caught(plant, short_run, bug, trials, attack):
    plant(bug)
    found = audited("chunked", trials=trials)
    assert found.verdict == "REFUTED"
    assert attack in found.second.attack


@pytest.mark.parametrize(
    "name", ["one-pass", "hosted", "stacked", "bfloat16", "dp-is-sgd", "persons"]
)
def test_each_other_program_passes_on_the_one_pass_route(short_run, monkeypatch, name):
    real, traced = gradients.in_one_pass, []

    def noting(loss, leaves, batch):
        backward = real(loss, leaves, batch)
        traced.append((backward.routes, len(backward.losses)))
        return backward

    monkeypatch.setattr(gradients, "in_one_pass", noting)
    found = audited(name, trials=1024)
    assert found.verdict == "not refuted"
    assert found.guarantee.unit == ("all rows of one person" if name == "persons" else "one row")
    routes, rows = traced[0]
    assert routes == ["vmap", "dense"]
    assert (rows < targets.PLAN.batch_size) == (name in ("hosted", "stacked", "persons"))


def test_the_sharded_audit_gets_itself_two_devices(short_run):
    shares = []
    found = audited("sharded", trials=1024, on_progress=lambda name, share: shares.append(share))
    assert found.verdict == "not refuted"
    assert 0 < shares[0] < shares[-1] == 1
