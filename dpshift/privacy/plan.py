"""One description of a DP-SGD run, read by the sampler, the noise and the accountant alike."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import accounting, balancing, sampling
from dpshift.privacy.accounting import GaussianSteps
from dpshift.privacy.balancing import BALANCE, COUNT_SHARE, ERROR_SHARE, GroupSetting, GroupWeights
from dpshift.privacy.clipping import summation
from dpshift.privacy.guarantee import Guarantee, unit_name

MOST_GROUPS = 1000
_UNSET: Any = None
_OF_BALANCING = {"balance": BALANCE, "count_share": COUNT_SHARE, "error_share": ERROR_SHARE}


def steps_for(epochs: float, num_examples: int, batch_size: float) -> int:
    """Returns the number of steps in which each unit is drawn `epochs` times on average."""
    return math.ceil(epochs * num_examples / batch_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The public constants of a DP-SGD run.

    The sampler, the noise and the accountant all read one plan, so that what is accounted is what
    is run. `guarantee` gives its epsilon, and `for_epsilon` finds the noise for a target.

    Attributes:
      num_examples: the number of rows, or of persons if `unit` is set. It is taken to be public.
      batch_size: the expected size of a Poisson batch, and the divisor of every noisy sum.
      steps: the number of updates.
      epochs: in place of `steps`: how often a unit is drawn, on average. Only the steps are kept.
      noise_multiplier: sigma, the noise's standard deviation over the clip norm.
      clip_norm: the bound on the L2 norm of one example's gradient. `inf`, with a noise multiplier
        of 0, is ordinary SGD.
      delta: the delta at which epsilon is stated.
      group_sizes: if given, each group fills an equal share of a batch (DP-IS-SGD), and every row
        is accounted at the smallest group's rate. The sizes are taken to be public.
      unit: what a person is called, such as "patient". Batches then hold persons with all their
        rows, and a person's gradient is the mean of their rows' clipped gradients.
      num_groups: if given, `train` runs Balanced DP-SGD on this many groups. It lowers the rates
        and clip norms of those that are large or easy, by noisy counts and errors that the
        guarantee covers. `batch_size` and `clip_norm` are then what no group exceeds.
      balance: a unit's weight starts as its group's size to the power of minus this. At 1 all
        groups weigh alike, and at 0 all units do. The higher it is, the more the noise matters.
      count_share: what the groups' counts cost, as a share of what the steps do.
      error_share: what their errors cost, as a share of what the gradients do. With 0, the weights
        stay as they start.
      spent_mu: the Gaussian-DP cost of what was learnt from the same units before training, such
        as a noisy mean that normalises the inputs. The guarantee covers it.

    Raises:
      DpshiftError: if a value is out of range, a batch cannot be filled, or there is noise without
        clipping.

    Examples:
      >>> import dpshift
      >>> plan = dpshift.Plan(num_examples=1000, batch_size=10, steps=100, noise_multiplier=1.0)
      >>> plan.sampling_rate, round(plan.guarantee().epsilon, 3)
      (0.01, 0.718)
      >>> import dataclasses
      >>> balanced = dataclasses.replace(plan, num_groups=4)  # which pays for four counts too
      >>> round(balanced.count_stddev), round(balanced.guarantee().epsilon, 3)
      (45, 0.721)
    """

    num_examples: int
    batch_size: float
    steps: int = _UNSET
    epochs: dataclasses.InitVar[float | None] = None
    noise_multiplier: float
    clip_norm: float = 1.0
    delta: float = 1e-5
    group_sizes: Sequence[float] = ()
    unit: str | None = None
    num_groups: int = 0
    balance: float = BALANCE
    count_share: float = COUNT_SHARE
    error_share: float = ERROR_SHARE
    spent_mu: float = 0.0

    def __post_init__(self, epochs: float | None) -> None:
        if (self.steps is None) == (epochs is None):
            raise DpshiftError("a plan needs its length as steps or as epochs; give one of the two")
        count = checks.integer("num_examples", self.num_examples, at_least=1)
        size, steps = checks.number("batch_size", self.batch_size, above=0), self.steps
        if epochs is not None:
            steps = steps_for(checks.number("epochs", epochs, above=0), count, size)
        checked = {
            "num_examples": count,
            "batch_size": size,
            "steps": checks.integer("steps", steps, at_least=1, at_most=2**31 - 1),
            "noise_multiplier": checks.number(
                "noise_multiplier", self.noise_multiplier, at_least=0, at_most=1e12
            ),
            # A smaller one could let the noise's scale underflow in float32.
            "clip_norm": checks.number("clip_norm", self.clip_norm, at_least=1e-12, allow_inf=True),
            "delta": checks.number("delta", self.delta, above=0, below=1),
            "group_sizes": tuple(
                checks.number("each of group_sizes", size, at_least=1) for size in self.group_sizes
            ),
            "num_groups": checks.integer(
                "num_groups", self.num_groups, at_least=0, at_most=MOST_GROUPS
            ),
            "balance": checks.number("balance", self.balance, at_least=0, at_most=1),
            "count_share": checks.number("count_share", self.count_share, at_least=1e-6, at_most=1),
            "error_share": checks.number("error_share", self.error_share, at_least=0, at_most=1),
            "spent_mu": checks.number("spent_mu", self.spent_mu, at_least=0, at_most=1e6),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.unit is not None and not (isinstance(self.unit, str) and self.unit):
            raise DpshiftError(
                'unit must be a name such as "patient"; the ids go to train\'s units'
            )
        if self.num_groups and self.group_sizes:
            raise DpshiftError(
                "num_groups counts the groups with noise, and group_sizes takes their sizes as "
                "public; give one of the two"
            )
        for name, usual in _OF_BALANCING.items():
            if not self.num_groups and getattr(self, name) != usual:
                raise DpshiftError(f"{name} is for Balanced DP-SGD; give num_groups too")
        if self.num_groups and math.isinf(self.clip_norm):
            raise DpshiftError(
                "num_groups gives each group a share of the clip norm; set a finite clip_norm, or "
                "use group_sizes for reweighting that is not private"
            )
        if self.batch_size > self.num_examples:
            raise DpshiftError(
                f"batch_size {self.batch_size:g} exceeds the {self.num_examples} "
                f"{'persons' if self.unit else 'examples'}; use a smaller batch"
            )
        if self.sampling_rate > 1:
            smallest, count = min(self.group_sizes), len(self.group_sizes)
            raise DpshiftError(
                f"the smallest of {count} groups has {smallest:g} rows, so a balanced batch holds "
                f"at most {count * smallest:g}; lower batch_size"
            )
        if math.isinf(self.clip_norm) and self.noise_multiplier > 0:
            raise DpshiftError(
                "noise without clipping gives no privacy; set a finite clip_norm, or "
                "noise_multiplier=0 for ordinary SGD"
            )

    def __repr__(self) -> str:
        # A release's journal stores this text, so a plan shows only the fields that apply to it.
        return f"Plan({', '.join(f'{name}={value!r}' for name, value in self.as_record().items())})"

    def as_record(self) -> dict[str, Any]:
        """Returns the arguments that make this plan, for JSON."""
        fields = dataclasses.asdict(self).items()
        unused = () if self.num_groups else ("num_groups", *_OF_BALANCING)
        unused += () if self.spent_mu else ("spent_mu",)
        return {name: value for name, value in fields if name not in unused}

    @classmethod
    def for_epsilon(
        cls,
        epsilon: float,
        *,
        num_examples: int,
        batch_size: float,
        steps: int = _UNSET,
        epochs: float | None = None,
        clip_norm: float = 1.0,
        delta: float = 1e-5,
        group_sizes: Sequence[float] = (),
        unit: str | None = None,
        num_groups: int = 0,
        balance: float = BALANCE,
        count_share: float = COUNT_SHARE,
        error_share: float = ERROR_SHARE,
        spent_mu: float = 0.0,
    ) -> Self:
        """Makes the plan with the least noise that meets a target epsilon.

        Args:
          epsilon: the target, which the plan's guarantee never exceeds.
          num_examples: the number of rows, or of persons if `unit` is set.
          batch_size: the expected size of a Poisson batch.
          steps: the number of updates.
          epochs: in place of `steps`: how often a unit is drawn, on average.
          clip_norm: the bound on the L2 norm of one example's gradient.
          delta: the delta at which the target holds.
          group_sizes: the public size of each group, for batches that balance the groups.
          unit: what a person is called, to protect all of a person's rows together.
          num_groups: the number of groups of Balanced DP-SGD. The target covers their counts.
          balance: from 0, where all units weigh alike, to 1, where all those groups do.
          count_share: what their counts cost, as a share of what the steps do.
          error_share: what their errors cost, as a share of what the gradients do.
          spent_mu: the Gaussian-DP cost of statistics taken before training. The target covers it.

        Returns:
          A plan whose noise multiplier is that of `dpshift.calibrate_noise`, or with `num_groups`
          or `spent_mu` a little more.

        Examples:
          >>> import dpshift
          >>> plan = dpshift.Plan.for_epsilon(0.1, num_examples=1000, batch_size=10, steps=100)
          >>> 0.099 < plan.guarantee().epsilon <= 0.1
          True
        """
        plan = cls(
            num_examples=num_examples,
            batch_size=batch_size,
            steps=steps,
            epochs=epochs,
            noise_multiplier=1.0,
            clip_norm=clip_norm,
            delta=delta,
            group_sizes=group_sizes,
            unit=unit,
            num_groups=num_groups,
            balance=balance,
            count_share=count_share,
            error_share=error_share,
            spent_mu=spent_mu,
        )
        sigma = accounting.least_noise(
            epsilon, delta, plan.sampling_rate, plan.steps, plan.paid_share, plan.spent_mu
        )
        return dataclasses.replace(plan, noise_multiplier=sigma)

    @property
    def _rates(self) -> list[float]:
        sizes = self.group_sizes or (self.num_examples,)
        return [self.batch_size / (len(sizes) * size) for size in sizes]

    @property
    def sampling_rate(self) -> float:
        """The largest probability with which any unit joins a batch, which is the one accounted."""
        return max(self._rates)

    @property
    def noise_stddev(self) -> float:
        """The noise on a batch's sum: sigma * clip_norm, and a little more to pay for rounding.

        In Balanced DP-SGD a unit also adds its error to the sum, and the noise grows with that.
        """
        crowding = self.sampling_rate * self.num_examples / self.batch_size
        allowance = summation.allowance(self.batch_size, crowding, self.unit is not None)
        allowance *= math.sqrt(1 + self.error_share) if self.num_groups else 1
        return self.noise_multiplier * self.clip_norm * allowance if self.noise_multiplier else 0.0

    @property
    def paid_share(self) -> float:
        """`count_share`, or 0 if the plan counts no groups."""
        return self.count_share if self.num_groups else 0.0

    @property
    def mechanism(self) -> GaussianSteps:
        """The run as the accountant sees it. No unit of any group is less private than this."""
        sigma, rate = self.noise_multiplier, self.sampling_rate
        run = GaussianSteps.of(sigma, rate, self.steps, self.paid_share)
        return run._replace(spent_mu=self.spent_mu)

    @property
    def count_stddev(self) -> float | None:
        """The noise on each group's count, in units; None without `num_groups`."""
        return self.mechanism.count_sigma

    @property
    def error_norm(self) -> float:
        """In Balanced DP-SGD, the most that one unit adds to the sums of the groups' errors."""
        return math.sqrt(self.error_share) * self.clip_norm

    def group_factors(self, weights: GroupWeights) -> tuple[jax.Array, jax.Array]:
        """Returns what each group's rate, and its clip norm, is multiplied by: at most 1."""
        counts, logs = (jnp.asarray(values, jnp.float32) for values in weights)
        return balancing.factors(counts, self.count_stddev, self.balance, logs)

    def group_settings(self, weights: GroupWeights) -> tuple[GroupSetting, ...]:
        """Returns each group's noisy count, with the rate and the clip norm that it has now."""
        rates, clips = (np.asarray(factors).tolist() for factors in self.group_factors(weights))
        return tuple(
            GroupSetting(count, rate * self.sampling_rate, clip * self.clip_norm)
            for count, rate, clip in zip(weights.counts, rates, clips, strict=True)
        )

    def reweighted(self, weights: GroupWeights, tallies: np.ndarray, steps: int) -> GroupWeights:
        """Returns the weights after an epoch of so many `steps`, from its noisy sums of errors."""
        if not self.error_share:
            return weights
        drawn = np.array([g.noisy_count * g.sampling_rate for g in self.group_settings(weights)])
        stddev = math.sqrt(steps) * self.noise_stddev / self.error_norm
        epoch = (tallies / self.error_norm, steps * drawn, stddev, steps / self.steps)
        return weights._replace(logs=balancing.reweighted(weights.logs, *epoch))

    @property
    def protected(self) -> str:
        """The unit of privacy in words, such as "one row" or "all rows of one patient"."""
        return unit_name(self.unit)

    def check_rows(self, rows: int) -> None:
        """Raises `DpshiftError` unless the data has as many rows as the plan."""
        if rows != self.num_examples:
            raise DpshiftError(
                f"the plan is for {self.num_examples} examples but data has {rows}; pass the "
                "whole training set, since the step draws its own batch"
            )

    def check_groups(self, groups: Any, rows: int) -> None:
        """Checks that `groups`, one integer for each row, is given exactly if the plan has any."""
        if (groups is None) == bool(self.group_sizes or self.num_groups):
            raise DpshiftError(
                "groups and the plan's num_groups or group_sizes go together; give both or neither"
            )
        if groups is not None and (
            jnp.shape(groups) != (rows,) or not jnp.issubdtype(jnp.result_type(groups), jnp.integer)
        ):
            raise DpshiftError(f"groups must be {rows} integers, one for each row")

    def check_no_counts(self, who: str) -> None:
        """Refuses `num_groups` for a caller that would neither draw the counts nor keep them."""
        if self.num_groups:
            raise DpshiftError(
                f"{who} keeps no counts, so it cannot run a plan with num_groups; use train, or "
                "give the plan public group_sizes"
            )

    def sample(self, key: jax.Array, groups: Any = None) -> sampling.Draw:
        """Draws one Poisson batch of rows, or of persons if `unit` is set.

        The guarantee needs a secret key that is used for nothing else, and the draw must stay
        secret too.

        Args:
          key: a JAX key. Each step needs its own.
          groups: each unit's group, numbered from 0, if the plan has `group_sizes`.

        Returns:
          A `Draw`, which gives the batch in chunks of a fixed size. It may be empty.

        Examples:
          >>> import dpshift, jax
          >>> plan = dpshift.Plan(num_examples=100, batch_size=10, steps=5, noise_multiplier=1.0)
          >>> draw = jax.jit(plan.sample)(dpshift.secret_key())
          >>> rows, mask = draw.chunk(0, 16)
          >>> rows.shape, mask.shape
          ((16,), (16,))
        """
        self.check_no_counts("sample")
        self.check_groups(groups, self.num_examples)
        batch = sampling.draw(key, self.num_examples, self.sampler_rates(), groups)
        return sampling.as_draw(batch, self.num_examples)

    def sampler_rates(self) -> sampling.Rates:
        """Returns each group's sampling rate, in the integer form that the sampler reads."""
        return sampling.Rates.of(self._rates, self.num_examples)

    def guarantee(self, steps: int | None = None) -> Guarantee:
        """Accounts for the plan. The result holds for a run under a secret key.

        Args:
          steps: accounts for this many steps and not for all. The number must be fixed without
            looking at the data: early stopping is charged for the whole plan.

        Returns:
          A `Guarantee`, with its epsilon, delta, unit, neighbour relation and accountant.

        Examples:
          >>> import dpshift
          >>> plan = dpshift.Plan(num_examples=1000, batch_size=10, steps=500, noise_multiplier=1.0)
          >>> round(plan.guarantee(steps=100).epsilon, 3)
          0.718
        """
        steps = self.steps if steps is None else checks.integer("steps", steps, at_least=0)
        bound = accounting.composition_bound({self.mechanism._replace(steps=steps): 1}, self.delta)
        return Guarantee(bound.epsilon, self.delta, bound.accountant, self.protected)

    def total_variation(self, *, relation: str = "add/remove") -> float:
        """Bounds the total variation of the whole plan, as `dpshift.total_variation` does.

        Args:
          relation: how neighbouring datasets differ: "add/remove" or "replace-one".

        Returns:
          The most that one unit can change the probability of any outcome.

        Examples:
          >>> import dpshift
          >>> plan = dpshift.Plan(num_examples=1000, batch_size=10, steps=100, noise_multiplier=1.0)
          >>> round(plan.total_variation(), 3)
          0.051
        """
        return accounting.run_total_variation(self.mechanism, relation)
