"""Total-variation (TV) stability: how far one example can move the distribution of the model."""

import math

from dpshift import checks
from dpshift.privacy import accounting, gaussian, pld


def tv_stability(epsilon: float, delta: float) -> float:
    """The TV that (epsilon, delta)-DP implies: (e^eps - 1 + 2 delta) / (e^eps + 1).

    It holds for the neighbour relation of the guarantee. `total_variation` is much tighter.
    """
    epsilon = checks.number("epsilon", epsilon, at_least=0, allow_inf=True)
    delta = checks.number("delta", delta, at_least=0, at_most=1)
    pure = math.tanh(epsilon / 2)  # the same formula, without overflow
    return pure + delta * (1 - pure)


def total_variation(
    *, noise_multiplier: float, sampling_rate: float, steps: int, relation: str = "add/remove"
) -> float:
    """An upper bound on DP-SGD's TV, read from its privacy-loss distribution.

    `relation` is "add/remove" or "replace-one". Replace-one TV bounds the expected gap between
    training accuracy and in-distribution test accuracy; it says nothing of a shifted test set.
    """
    sigma, rate, steps = accounting.check_mechanism(noise_multiplier, sampling_rate, steps)
    checks.one_of("relation", relation, pld.RELATIONS)
    if steps == 0 or rate == 0:
        return 0.0
    step_mu = (2 if relation == "replace-one" else 1) / sigma if sigma else math.inf
    full_batch = gaussian.gaussian_total_variation(step_mu * math.sqrt(steps))
    if rate == 1:
        return full_batch
    # Two coupled runs part only in a step that draws the example and then tells them apart.
    coupled = -math.expm1(steps * math.log1p(-rate * gaussian.gaussian_total_variation(step_mu)))
    distribution = pld.composed(sigma, rate, steps, relation)
    if distribution is None:
        return min(full_batch, coupled)
    return min(full_batch, coupled, float(distribution.get_delta_for_epsilon(0.0)))
