"""A moving average of the parameters. It reads only noisy iterates, and so costs no privacy."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpshift.privacy.onepass.factors import widen


def updated(average: Any, params: Any, decay: float, step: jax.Array) -> Any:
    # Early on it decays faster, or a short run would end near its initial parameters.
    decay_now = jnp.minimum(decay, (1 + step) / (10 + step))
    return optax.incremental_update(*jax.tree.map(widen, (params, average)), 1 - decay_now)


def like(average: Any, params: Any) -> Any:
    """The average, which is kept in float32 or better, in the parameters' own types."""
    return jax.tree.map(lambda mean, param: mean.astype(param.dtype), average, params)
