"""What a release uses where it is given no setting. All follows from public numbers and the probe.

The constants were chosen on the digits, Adult, Fashion-MNIST and the sentiment sentences.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from dpshift.privacy.plan import Plan
from dpshift.privacy.units import Units
from dpshift.release.probe import Probe
from dpshift.training.objective import cross_entropy
from dpshift.training.problem import Problem

EPOCHS = 40
_MOMENTUM = 0.9
_STEPS, _SMALLEST_BATCH, _LARGEST_BATCH = 400, 256, 8192
_LOSS_NOISE = 1.1  # how far a run's noise moves a loss, in losses of a model that knows nothing
_LEAST_CLIP = 0.2  # of a typical gradient's norm
_LONGEST_STEP = 30  # in units of a run's noise


def momentum_sgd(learning_rate: Any) -> optax.GradientTransformation:
    """Returns the default optimiser of a release."""
    return optax.sgd(learning_rate, momentum=_MOMENTUM)


class Scale(NamedTuple):
    """How large a model's gradients are, and how far its parameters may move.

    Without a probe, the values suit inputs and parameters of order 1.

    Attributes:
      clip_norm: the default one.
      total_noise: the standard deviation of the noise that a whole run leaves on a parameter.
      longest_step: the most of learning rate times clip norm. With little noise, more overshoots.
    """

    clip_norm: float = 1.0
    total_noise: float = 0.1
    longest_step: float = 0.4

    @classmethod
    def probed(
        cls, key: jax.Array, probe: Probe, problem: Problem, units: Units, plan: Plan, classes: int
    ) -> Self:
        """Runs `probe`, and returns the scale for `plan`. `classes` is 0 if the model has none."""
        known = math.log(classes) if problem.loss.loss is cross_entropy else None
        if not (sizes := probe.sizes(key, problem, units, known)):
            return cls()
        # A low clip norm makes the most of the noise, but overstates the commoner outcome. With
        # two, that shifts every prediction, so it is worth it only where the noise is strong.
        count = sum(p.size for p in jax.tree.leaves(problem.frozen.trainable(problem.param_shapes)))
        noise = math.sqrt(count / plan.steps) * plan.noise_multiplier / plan.batch_size
        share = _LEAST_CLIP if classes > 2 else np.clip(0.1 / math.sqrt(noise), _LEAST_CLIP, 1)
        total_noise = _LOSS_NOISE * sizes.loss / sizes.norm
        return cls(_rounded(share * sizes.norm), total_noise, _LONGEST_STEP * total_noise)

    def learning_rate(self, plan: Plan) -> float:
        """Returns the highest rate for `momentum_sgd` within `total_noise` and `longest_step`."""
        stddev = plan.noise_multiplier * plan.clip_norm
        noise_at_rate_1 = stddev * math.sqrt(plan.steps) / (plan.batch_size * (1 - _MOMENTUM))
        return _rounded(min(self.total_noise / noise_at_rate_1, self.longest_step / plan.clip_norm))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


class Defaults(NamedTuple):
    """The defaults of one release. Its journal keeps them, so that it resumes under any version.

    Attributes:
      epochs: how often a unit is drawn, on average.
      batch_size: the expected number of units in a batch.
      probe: None if there is none.
      scale: None until the probe has run.
    """

    epochs: float
    batch_size: float
    probe: Probe | None = None
    scale: Scale | None = Scale()

    @classmethod
    def of(cls, count: int, epochs: float | None, probe: Probe | None) -> Self:
        """For `count` training units, and the `epochs` that were given, if any."""
        size = np.clip((epochs or EPOCHS) * count // _STEPS, _SMALLEST_BATCH, _LARGEST_BATCH)
        return cls(EPOCHS, min(int(size), count), probe, None if probe else Scale())

    @classmethod
    def from_record(cls, epochs: float, batch_size: float, probe: Any, scale: Any) -> Self:
        """From the JSON of `_asdict`."""
        return cls(epochs, batch_size, probe and Probe(*probe), scale and Scale(*scale))
