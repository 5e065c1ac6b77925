"""One description of a DP-SGD run, read by the sampler, the noise and the accountant alike."""

import dataclasses
import math
from typing import Self

import jax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import accounting, sampling, stability
from dpshift.privacy.guarantee import Guarantee


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The public constants of a run.

    Attributes:
      num_examples: the number of rows, which is taken to be public.
      batch_size: the expected size of a Poisson batch, and the divisor of every noisy sum.
      steps: the number of updates.
      noise_multiplier: sigma; the noise on a sum has standard deviation sigma * clip_norm.
      clip_norm: the bound on one example's gradient. `inf`, with sigma 0, is ordinary SGD.
      delta: the delta at which epsilon is stated.
    """

    num_examples: int
    batch_size: float
    steps: int
    noise_multiplier: float
    clip_norm: float = 1.0
    delta: float = 1e-5

    def __post_init__(self) -> None:
        checked = {
            "num_examples": checks.integer("num_examples", self.num_examples, at_least=1),
            "batch_size": checks.number("batch_size", self.batch_size, above=0),
            "steps": checks.integer("steps", self.steps, at_least=1, at_most=2**31 - 1),
            "noise_multiplier": checks.number(
                "noise_multiplier", self.noise_multiplier, at_least=0, at_most=1e12
            ),
            # A smaller one could let the noise's scale underflow in float32.
            "clip_norm": checks.number("clip_norm", self.clip_norm, at_least=1e-12, allow_inf=True),
            "delta": checks.number("delta", self.delta, above=0, below=1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.batch_size > self.num_examples:
            raise DpshiftError(
                f"batch_size {self.batch_size:g} exceeds the {self.num_examples} examples; "
                "use a smaller batch"
            )
        if math.isinf(self.clip_norm) and self.noise_multiplier > 0:
            raise DpshiftError(
                "noise without clipping gives no privacy; set a finite clip_norm, or "
                "noise_multiplier=0 for ordinary SGD"
            )

    @classmethod
    def for_epsilon(
        cls,
        epsilon: float,
        *,
        num_examples: int,
        batch_size: float,
        steps: int,
        clip_norm: float = 1.0,
        delta: float = 1e-5,
    ) -> Self:
        """The plan with the least noise that meets `epsilon`."""
        plan = cls(
            num_examples=num_examples,
            batch_size=batch_size,
            steps=steps,
            noise_multiplier=1.0,
            clip_norm=clip_norm,
            delta=delta,
        )
        sigma = accounting.calibrate_noise(
            epsilon=epsilon, delta=delta, sampling_rate=plan.sampling_rate, steps=steps
        )
        return dataclasses.replace(plan, noise_multiplier=sigma)

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.num_examples

    @property
    def noise_stddev(self) -> float:
        """The standard deviation of the noise on a batch's clipped sum."""
        return self.noise_multiplier * self.clip_norm if self.noise_multiplier else 0.0

    def sample(self, key: jax.Array) -> sampling.Draw:
        """One Poisson batch. Each step needs its own key."""
        return sampling.poisson_sample(key, self.num_examples, self.sampling_rate)

    def guarantee(self, steps: int | None = None) -> Guarantee:
        """The guarantee of the whole plan, or after a number of steps fixed without the data."""
        steps = self.steps if steps is None else steps
        bound = accounting.epsilon_bound(
            self.noise_multiplier, self.sampling_rate, steps, self.delta
        )
        return Guarantee(bound.epsilon, self.delta, bound.accountant)

    def total_variation(self, *, relation: str = "add/remove") -> float:
        """The whole plan's TV stability; see `dpshift.total_variation`."""
        return stability.total_variation(
            noise_multiplier=self.noise_multiplier,
            sampling_rate=self.sampling_rate,
            steps=self.steps,
            relation=relation,
        )
