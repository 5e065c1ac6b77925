"""The optimiser of a run."""

from collections.abc import Callable

import jax
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.privacy.noise import add_noise

Builder = Callable[[float], optax.GradientTransformation]


def build(
    config: ConfigDict, own: Builder | None, rate: float, weight_decay: float
) -> optax.GradientTransformation:
    if own and not callable(own):
        raise DpshiftError("optimizer must be a function of the learning rate, such as optax.adam")
    momentum, nesterov = config.train.momentum, config.train.nesterov
    plain = own(rate) if own else optax.sgd(rate, momentum, nesterov=nesterov)
    return optax.chain(optax.add_decayed_weights(weight_decay), plain) if weight_decay else plain


def after_noise(
    key: jax.Array, stddev: float, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """For the control without clipping. It gives no privacy, so no plan allows it."""

    def update(
        grads: optax.Updates, key: jax.Array, params: optax.Params | None = None
    ) -> tuple[optax.Updates, jax.Array]:
        noise_key, key = jax.random.split(key)
        return add_noise(noise_key, grads, stddev), key

    return optax.chain(optax.GradientTransformation(lambda _: key, update), optimizer)
