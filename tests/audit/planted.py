"""Bugs to plant in the real mechanisms. Each patches the product through a `MonkeyPatch`.

As a script it audits each mechanism that it is given, or all, under each bug that applies:

    JAX_NUM_CPU_DEVICES=2 python tests/audit/planted.py [--quick] [NAME ...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift.audit.catalogue import MECHANISMS
from dpshift.margin import search
from dpshift.margin.default.rows import Rows
from dpshift.privacy import clipping, noise
from dpshift.privacy.plan import Plan
from dpshift.privacy.units import Units
from dpshift.training import mechanism, roster


def half_the_noise(patch):
    real = noise.add_noise
    patch.setattr(noise, "add_noise", lambda key, tree, stddev: real(key, tree, stddev / 2))


def no_clipping(patch):
    real = clipping.clipped_grad_sum
    patch.setattr(
        clipping, "clipped_grad_sum", lambda *a, **k: real(*a, **k | {"clip_norm": np.inf})
    )


def reused_key(patch):
    """Only the noise's: the batches stay fresh."""
    real = mechanism.draw

    def draw(count, rows, dials, step):
        first = real(count, rows, dials, jnp.zeros_like(step))
        return real(count, rows, dials, step)._replace(noise_key=first.noise_key)

    patch.setattr(mechanism, "draw", draw)


def drawn_divisor(patch):
    real = mechanism.update

    def update(objective, optimizer_of, state, sums, drawn, dials):
        dials = dials._replace(batch_size=jnp.maximum(drawn.marks.size, 1))
        return real(objective, optimizer_of, state, sums, drawn, dials)

    patch.setattr(mechanism, "update", update)


def overall_rate_accounted(patch):
    patch.setattr(Plan, "sampling_rate", property(lambda p: p.batch_size / p.num_examples))


def whole_share_for_each_row(patch):
    """A person's gradient is the sum of their rows' clipped gradients."""
    patch.setattr(roster, "_shares", lambda owners: jnp.ones(len(owners)))


def half_the_release_noise(patch):
    real = noise.release
    patch.setattr(noise, "release", lambda key, total, mu: real(key, total, 2 * mu))


def reused_release_key(patch):
    """Each release takes the key of the first one of its shape in that fit."""
    real, firsts = noise.release, {}

    def release(key, total, mu):
        if total.shape not in firsts:
            firsts.clear()
        return real(firsts.setdefault(total.shape, key), total, mu)

    patch.setattr(noise, "release", release)


def half_the_search_noise(patch):
    patch.setattr(search, "sum_bound", lambda n: 0.5)


def unclipped_rows(patch):
    """The descent takes no row to be longer than 1."""
    real = Rows.lengths
    patch.setattr(Rows, "lengths", lambda rows: np.minimum(real(rows), 1))


def unbounded_person(patch):
    patch.setattr(Units, "weights", lambda units, sizes: 1 / np.maximum(sizes, 1))


def bugs_for(name):
    sgd = [half_the_noise, no_clipping, reused_key, drawn_divisor]
    return {
        "gaussian": sgd[:2],
        "dp-is-sgd": [*sgd, overall_rate_accounted],
        "persons": [*sgd, whole_share_for_each_row],
        "margin": [half_the_release_noise, unclipped_rows, reused_release_key],
        "margin-paper": [half_the_search_noise, unbounded_person],
        "featurizer": [half_the_release_noise, unbounded_person, reused_release_key],
        "table": [half_the_release_noise, unbounded_person],
    }.get(name, sgd)


if __name__ == "__main__":
    assert jax.local_device_count() > 1, "a patch would not reach the sharded audit's process"
    for name in [word for word in sys.argv[1:] if word != "--quick"] or MECHANISMS:
        for bug in bugs_for(name):
            with pytest.MonkeyPatch.context() as patch:
                bug(patch)
                report = dpshift.run_audit(name, quick="--quick" in sys.argv)
            attack = report.findings[name].second.attack
            print(f"{bug.__name__:24}{str(report).splitlines()[2]}  ({attack})", flush=True)
