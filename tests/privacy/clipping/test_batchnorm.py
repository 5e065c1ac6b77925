"""Updating BatchNorm is found whatever Flax calls its methods."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from dpshift import DpshiftError
from dpshift.privacy.clipping import batchnorm

X = jnp.ones((3, 4))


def linen(layer):
    return lambda x: layer.init_with_output(jax.random.key(0), x)[0]


@pytest.fixture(autouse=True)
def found_anew(monkeypatch):
    monkeypatch.setattr(batchnorm, "_statistics_line", batchnorm._statistics_line.__wrapped__)


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        (nn.BatchNorm, linen(nn.BatchNorm(False))),
        (nnx.BatchNorm, lambda x: nnx.BatchNorm(4, rngs=nnx.Rngs(0))(x)),
    ],
)
def test_a_renamed_batchnorm_is_refused(layer, loss, monkeypatch):
    method = inspect.unwrap(layer.__call__)
    renamed = method.__code__.replace(co_name="forward", co_qualname="Norm.forward")
    monkeypatch.setattr(method, "__code__", renamed)
    with pytest.raises(DpshiftError, match="GroupNorm"):
        batchnorm.refuse_updates(loss, X)


def test_other_normalisations_pass_and_a_check_that_went_blind_says_so(monkeypatch):
    others = nn.Sequential([nn.LayerNorm(), nn.GroupNorm(2), nn.RMSNorm(), nn.BatchNorm(True)])
    batchnorm.refuse_updates(linen(others), X)
    monkeypatch.setattr(nn.BatchNorm, "__call__", lambda _, x: x)
    with pytest.raises(DpshiftError, match="cannot see whether BatchNorm"):
        batchnorm.refuse_updates(linen(others), X)
