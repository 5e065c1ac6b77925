"""Bugs to plant in the real mechanisms. Each patches the product through a `MonkeyPatch`.

`is_on` lets a test switch a bug on and off in a program that is compiled once.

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
from dpshift.margin.additive import survey
from dpshift.margin.default.preprocessing import PreprocessedRows
from dpshift.privacy import balancing, clipping, keys, noise
from dpshift.privacy.clipping import summation
from dpshift.privacy.plan import Plan
from dpshift.privacy.units import Units
from dpshift.training import batches, dp_sgd, kernel


def always():
    return True


def half_the_noise(patch, is_on=always):
    real = noise.noisy_total

    def noisy_total(key, total, stddev, finer=0):
        return real(key, total, jnp.where(is_on(), stddev / 2, stddev), finer)

    patch.setattr(noise, "noisy_total", noisy_total)


def no_clipping(patch, is_on=always):
    real = clipping.clipped_total

    def total(loss, params, batch, clip_norm, *rest):
        return real(loss, params, batch, jnp.where(is_on(), np.inf, clip_norm), *rest)

    patch.setattr(clipping, "clipped_total", total)


def reused_key(patch, is_on=always):
    """Only the noise's: the batches stay fresh."""
    real = dp_sgd.draw

    def draw(key, *rest):
        drawn = real(key, *rest)
        return drawn._replace(noise_key=jnp.where(is_on(), key, drawn.noise_key))

    patch.setattr(dp_sgd, "draw", draw)


def drawn_divisor(patch, is_on=always):
    real = dp_sgd.update

    def update(state, sums, drawn, hyper, config):
        divisor = jnp.where(is_on(), jnp.maximum(drawn.batch.size, 1), hyper.batch_size)
        return real(state, sums, drawn, hyper._replace(batch_size=divisor), config)

    patch.setattr(dp_sgd, "update", update)


STEP_BUGS = (half_the_noise, no_clipping, reused_key, drawn_divisor)


def padding_counted(patch):
    real = dp_sgd.chunk_rows

    def chunk_rows(number, drawn, config):
        rows, mask = real(number, drawn, config)
        return rows, mask | mask[..., :1]

    patch.setattr(dp_sgd, "chunk_rows", chunk_rows)


def same_chunk_on_each_device(patch):
    patch.setattr(dp_sgd, "_number_in_batch", lambda number, mesh: 2 * number)


def overall_rate_accounted(patch):
    patch.setattr(Plan, "sampling_rate", property(lambda p: p.batch_size / p.num_examples))


def small_groups_raised(patch):
    """The largest group has the plan's clip norm, and the smaller ones have more."""
    real = balancing.factors

    def factors(*given):
        rates, clips = real(*given)
        return rates, clips / (rates * clips).min()

    patch.setattr(balancing, "factors", factors)


def whole_share_for_each_row(patch):
    """A person's gradient is the sum of their rows' clipped gradients."""
    patch.setattr(batches, "_shares", lambda owners: jnp.ones(len(owners)))


def no_fresh_bits_in_train(patch):
    patch.setattr(keys, "fresh", lambda key: key)


def one_nonce_for_all_runs(patch):
    patch.setattr(keys, "new_nonce", lambda: jnp.zeros(4, jnp.uint32))


def unrounded_noise(patch):
    def noisy_total(key, total, stddev, finer=0):
        leaves, structure = jax.tree.flatten(total.rounded())
        own = jax.random.split(key, len(leaves))
        noisy = [
            x + stddev * noise.standard_normal(k, x.shape) for x, k in zip(leaves, own, strict=True)
        ]
        return jax.tree.unflatten(structure, noisy)

    patch.setattr(noise, "noisy_total", noisy_total)


def one_running_sum(patch):
    """Each chunk is added to the whole sum so far."""
    real, layout = kernel.StepConfig, {"cells": 1, "plain_chunks": 0}
    patch.setattr(kernel, "StepConfig", lambda *fields, **named: real(*fields, **named | layout))


def half_the_release_noise(patch):
    real = noise.host_normals
    patch.setattr(noise, "host_normals", lambda key, shape: real(key, shape) / 2)


def reused_release_key(patch):
    """Each release takes the key of the first one of its shape in that fit."""
    real, firsts = noise.host_normals, {}

    def host_normals(key, shape):
        if shape not in firsts:
            firsts.clear()
        return real(firsts.setdefault(shape, key), shape)

    patch.setattr(noise, "host_normals", host_normals)


def half_the_search_noise(patch):
    patch.setattr(summation, "allowance", lambda units: 0.5)


def unclipped_rows(patch):
    """The descent takes no row to be longer than 1."""
    real = PreprocessedRows.lengths
    patch.setattr(PreprocessedRows, "lengths", lambda rows: np.minimum(real(rows), 1))


def unbounded_person(patch):
    patch.setattr(Units, "weights", lambda units, sizes: 1 / np.maximum(sizes, 1))


def no_threshold(patch):
    patch.setattr(survey, "name_threshold", lambda mu, delta, most: 0)


def bugs_for(name):
    return {
        "gaussian": STEP_BUGS[:2],
        "chunked": [*STEP_BUGS, padding_counted],
        "sharded": [*STEP_BUGS, same_chunk_on_each_device],
        "dp-is-sgd": [*STEP_BUGS, overall_rate_accounted],
        "balanced": [*STEP_BUGS, small_groups_raised],
        "persons": [*STEP_BUGS, whole_share_for_each_row],
        "reused-key": [no_fresh_bits_in_train, one_nonce_for_all_runs],
        "low-bits": [unrounded_noise],
        "many-rows": [one_running_sum, whole_share_for_each_row],
        "margin": [half_the_release_noise, unclipped_rows, reused_release_key],
        "margin-paper": [half_the_search_noise, unbounded_person],
        "featurizer": [half_the_release_noise, unbounded_person, reused_release_key],
        "probe": [half_the_release_noise, unbounded_person, reused_release_key],
        "names": [half_the_release_noise, no_threshold],
        "pairs": [half_the_release_noise, unbounded_person],
        "figures": [half_the_release_noise, unbounded_person],
        "table": [half_the_release_noise, unbounded_person],
        "regression": [half_the_release_noise, unbounded_person],
    }.get(name, STEP_BUGS)


if __name__ == "__main__":
    assert jax.local_device_count() > 1, "a patch would not reach the sharded audit's process"
    for name in [word for word in sys.argv[1:] if word != "--quick"] or MECHANISMS:
        for bug in bugs_for(name):
            with pytest.MonkeyPatch.context() as patch:
                bug(patch)
                report = dpshift.run_audit(name, quick="--quick" in sys.argv)
            attack = report.findings[name].second.attack
            print(f"{bug.__name__:27}{str(report).splitlines()[2]}  ({attack})", flush=True)
