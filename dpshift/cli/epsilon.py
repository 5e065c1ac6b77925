"""`dpshift epsilon`: the accountant in plain words."""

import math
import textwrap
from collections.abc import Sequence

from absl import flags

from dpshift.checks import DpshiftError
from dpshift.cli import arguments
from dpshift.privacy import guarantee

_USAGE = "epsilon (--noise_multiplier S | --epsilon E) --sampling_rate Q --steps T [--delta D]"


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    for name, default, about in (
        ("noise_multiplier", None, "sigma: the noise's standard deviation over the clip norm"),
        ("epsilon", None, "a target, to find the noise multiplier that meets it"),
        ("sampling_rate", None, "the expected batch size over the number of rows"),
        ("delta", 1e-5, "well below 1 / rows (default 1e-5)"),
    ):
        flags.DEFINE_float(name, default, about, flag_values=values)
    flags.DEFINE_integer("steps", None, "the number of updates", flag_values=values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    arguments.parse(command, values, argv)
    arguments.require(values, "sampling_rate", "steps")
    if (values.noise_multiplier is None) == (values.epsilon is None):
        raise DpshiftError("give either --noise_multiplier or a target --epsilon")

    sigma, rate, steps = values.noise_multiplier, values.sampling_rate, values.steps
    if sigma is None:
        sigma = _printable_noise(values.epsilon, rate, steps, values.delta)
        print(f"Noise multiplier {sigma:g} meets the target epsilon of {values.epsilon:g}.\n")
    for paragraph in _explain(sigma, rate, steps, values.delta):
        print(textwrap.fill(paragraph, 100, subsequent_indent="    "))


def _printable_noise(target: float, rate: float, steps: int, delta: float) -> float:
    from dpshift.privacy.accounting import calibrate_noise

    sigma = calibrate_noise(epsilon=target, delta=delta, sampling_rate=rate, steps=steps)
    return float(guarantee.rounded_up(sigma, 5).replace(",", ""))


def _explain(sigma: float, rate: float, steps: int, delta: float) -> list[str]:
    from dpshift.privacy import accounting
    from dpshift.privacy.accounting import total_variation, tv_stability
    from dpshift.privacy.guarantee import Guarantee

    epsilon, accountant = accounting.epsilon_bound(sigma, rate, steps, delta)
    loose = tv_stability(epsilon, delta)
    added, replaced = (
        total_variation(noise_multiplier=sigma, sampling_rate=rate, steps=steps, relation=relation)
        for relation in ("add/remove", "replace-one")
    )

    def bound(value: float) -> str:
        return guarantee.rounded_up(value, 3)

    if math.isinf(epsilon):
        meaning = "Without noise there is no guarantee."
    elif epsilon >= guarantee.WEAK_EPSILON:
        meaning = "An epsilon this large promises almost no privacy; add noise or take fewer steps."
    else:
        meaning = (
            f"Adding or removing one row makes any outcome at most {bound(math.exp(epsilon))} "
            f"times as likely, plus {delta:g}."
        )
    return [
        str(Guarantee(epsilon, delta, accountant)),
        f"  {meaning}",
        f"  This holds for {steps:,} steps at noise multiplier {sigma:g}, if each batch takes each "
        f"row independently with probability {rate:g} (not by shuffling) and the seed is secret.",
        "Total variation (TV), where 0 is perfectly stable and 1 promises nothing:",
        f"  {bound(loose)} add/remove, from epsilon and delta alone.",
        f"  {bound(added)} add/remove, from the privacy-loss distribution: a fair guess at whether "
        f"a row was used is right at most {bound(50 + 50 * added)}% of the time.",
        f"  {bound(replaced)} replace-one, from the same: the most by which training accuracy can "
        "exceed unshifted test accuracy, in expectation.",
    ]
