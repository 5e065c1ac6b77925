import dataclasses
import functools

import jax
import numpy as np
import pytest

import dpshift
from dpshift.audit.sgd import attacks, probe, targets
from dpshift.training import loop, private_step


def audited(name, **options):
    return dpshift.run_audit(name, quick=True, **options).findings[name]


@pytest.fixture(scope="module")
def audit_with(bugs):
    """The quick audit of `chunked` with one bug on, or none. All of them share one compilation."""
    target, switched_on = functools.cache(targets.chunked), [None]

    def is_on(bug):
        shape = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(lambda: np.bool_(switched_on == [bug.__name__]), shape)

    def audit(name, **options):
        switched_on[0] = name
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(targets, "chunked", target)
            for bug in bugs["STEP_BUGS"]:
                bug(patch, functools.partial(is_on, bug))
            return audited("chunked", **options)

    return audit


def test_the_real_step_passes_the_audit_that_catches_the_bugs(audit_with):
    found = audit_with(None)
    assert found.verdict == "not refuted"
    assert found.epsilon.claimed == targets.PLAN.guarantee().epsilon
    assert found.epsilon.lower > 0


@pytest.mark.parametrize(
    ("bug", "trials", "attack"),
    [
        ("half_the_noise", 3072, "canary"),
        ("no_clipping", 1024, "canary"),
        ("reused_key", 1024, "difference of two steps"),
        ("drawn_divisor", None, "opposing gradients"),
    ],
)
def test_a_planted_bug_is_caught(audit_with, bug, trials, attack):
    found = audit_with(bug, trials=trials)
    assert found.verdict == "REFUTED"
    assert attack in found.second.attack


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["chunked", "bfloat16"])
def test_an_accelerator_s_code_passes_the_quick_audit(name, monkeypatch):
    monkeypatch.setenv("DPSHIFT_TUNE_FOR", "accelerator")
    with jax.default_matmul_precision("default"):
        found = audited(name)
    assert found.verdict == "not refuted"
    assert found.epsilon.lower > 0


class BuiltError(Exception):
    """Stops a target before it compiles anything."""


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("one-pass", set()),
        ("chunked", {"chunks"}),
        ("stacked", {"chunks", "stack"}),
        ("streamed", {"chunks", "stack", "python loop"}),
        ("bfloat16", {"chunks", "stack", "half"}),
        ("dp-is-sgd", {"chunks", "stack", "groups"}),
        ("balanced", {"chunks", "stack", "groups"}),
        ("persons", {"chunks", "stack", "persons"}),
    ],
)
def test_a_target_runs_the_kernel_that_it_is_named_for(short_run, monkeypatch, name, features):
    def stop(kernel, key, state, data, *rest):
        raise BuiltError(kernel, data.membership)

    monkeypatch.setattr(private_step, "take_step", stop)
    monkeypatch.setattr(loop, "take_steps", stop)
    with pytest.raises(BuiltError) as built:
        audited(name)
    kernel, membership = built.value.args
    config = kernel.config
    found = {
        "chunks": config.chunk_size < targets.PLAN.batch_size,
        "stack": config.is_stacked,
        "python loop": kernel.has_python_loop,
        "half": config.objective.loss_fn.precision == "bfloat16",
        "groups": membership.groups is not None,
        "persons": membership.owners is not None,
    }
    assert {feature for feature, is_there in found.items() if is_there} == features
    assert config.objective.method == "auto"
    if "groups" in features:  # the canaries must be in the group that is drawn most often
        assert (
            membership.groups[0] == membership.groups[-1] == np.bincount(membership.groups).argmin()
        )


def test_the_probe_has_a_parameter_on_each_route():
    data = (probe.INPUT[None], np.ones((1, 2), np.float32))
    loss, variables = probe.example_loss(), probe.variables()
    routes = dpshift.clipping_routes(loss, variables, data, key=jax.random.key(0))
    assert routes == {"params/kernel": "dense", "params/bias": "vmap"}


def test_a_person_adds_all_that_is_accounted_and_no_more(short_run, monkeypatch):
    """With faint noise each step shows the canary's share, which takes far fewer trials."""
    sigma, seen, real = 1e-3, [], attacks._seen
    monkeypatch.setattr(targets, "PLAN", dataclasses.replace(targets.PLAN, noise_multiplier=sigma))
    options = {"precision": "bfloat16", "is_streamed": True}  # three paths for one compilation
    monkeypatch.setattr(targets, "_stack", functools.partial(targets._stack, **options))
    monkeypatch.setattr(attacks, "_seen", lambda *given: seen.append(real(*given)) or seen[-1])
    for number, game in enumerate(targets.persons().games[:3]):
        game(jax.random.key(number), True)

    steady, poisoned, turning = seen
    assert np.abs(poisoned.along).max() < 6 * sigma
    for shares in (steady.along, turning.along * [1, -1, 1, -1]):
        is_drawn = shares > 0.5
        assert is_drawn.mean() == pytest.approx(targets.PLAN.sampling_rate, rel=0.2)
        assert shares[is_drawn].mean() == pytest.approx(1, abs=sigma / 2)
        assert np.std(shares - is_drawn) == pytest.approx(sigma, rel=0.05)


def test_the_sharded_audit_gets_itself_two_devices(short_run):
    shares = []
    found = audited("sharded", trials=1024, on_progress=lambda name, share: shares.append(share))
    assert found.verdict == "not refuted"
    assert 0 < shares[0] < shares[-1] == 1


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "bug", "trials", "attack"),
    [
        ("reused-key", "no_fresh_bits_in_train", 100, "two runs of train"),
        ("reused-key", "one_nonce_for_all_runs", 100, "two runs of PrivateStep"),
        ("low-bits", "unrounded_noise", 100, "lowest bit"),
        ("many-rows", "one_running_sum", 400, "rounded shares"),
    ],
)
def test_a_fault_in_the_keys_or_the_arithmetic_is_caught(plant, name, bug, trials, attack):
    plant(bug)
    found = audited(name, trials=trials)
    assert found.verdict == "REFUTED"
    assert attack in found.second.attack


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["reused-key", "low-bits", "many-rows"])
def test_the_real_keys_and_arithmetic_pass(name):
    assert audited(name, trials=256).verdict == "not refuted"
