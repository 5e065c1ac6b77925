"""The optimiser of a run, as a function of settings in which stacked runs may differ."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.privacy.noise import add_noise

Builder = Callable[[float], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """With a `fixed_rate`, only runs of that learning rate share a stack."""

    momentum: float
    nesterov: bool
    own: Builder | None = dataclasses.field(hash=False)
    fixed_rate: float | None = None

    def __call__(
        self, learning_rate: Any, weight_decay: Any = None, noise: Any = None
    ) -> optax.GradientTransformation:
        """`noise` is a key and a deviation, for the control without clipping."""
        sgd = functools.partial(optax.sgd, momentum=self.momentum, nesterov=self.nesterov)
        optimizer = (self.own or sgd)(self.fixed_rate or learning_rate)
        if weight_decay is not None:
            optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optimizer)
        return optimizer if noise is None else _after_noise(noise[0], noise[1], optimizer)


def build(config: ConfigDict, own: Builder | None, rate: float) -> Optimizer:
    if own and not callable(own):
        raise DpshiftError("optimizer must be a function of the learning rate, such as optax.adam")
    fixed_rate = rate if own and not _takes_a_traced_rate(own) else None
    return Optimizer(config.train.momentum, config.train.nesterov, own, fixed_rate)


def _takes_a_traced_rate(own: Builder) -> bool:
    def one_update(rate: Any, params: jax.Array) -> Any:
        optimizer = own(rate)
        return optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(one_update, 0.1, jnp.zeros((2, 2)))
    except Exception:  # a fault that is not about tracing comes again with the plain number
        return False
    return True


def _after_noise(
    key: jax.Array, stddev: float, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """It gives no privacy, so no plan allows it."""

    def update(
        grads: optax.Updates, key: jax.Array, params: optax.Params | None = None
    ) -> tuple[optax.Updates, jax.Array]:
        noise_key, key = jax.random.split(key)
        return add_noise(noise_key, grads, stddev), key

    return optax.chain(optax.GradientTransformation(lambda _: key, update), optimizer)
