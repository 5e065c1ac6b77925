"""`dpshift epsilon`: the accountant in plain words."""

import math
import textwrap

from dpshift.checks import DpshiftError
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.privacy import guarantee

_USAGE = "epsilon (--noise_multiplier S | --epsilon E) --sampling_rate Q --steps T [--delta D]"
_FLAGS = (
    Flag("noise_multiplier", "sigma: the noise's standard deviation over the clip norm", "number"),
    Flag("epsilon", "a target, to find the noise multiplier that meets it", "number"),
    Flag("sampling_rate", "the expected batch size over the number of rows", "number"),
    Flag("delta", "well below 1 / rows (default 1e-5)", "number", 1e-5),
    Flag("steps", "the number of updates", "integer"),
)


def _run(args: Arguments) -> None:
    args.require("sampling_rate", "steps")
    if (args.noise_multiplier is None) == (args.epsilon is None):
        raise DpshiftError("give either --noise_multiplier or a target --epsilon")

    sigma, rate, steps = args.noise_multiplier, args.sampling_rate, args.steps
    if sigma is None:
        sigma = _printable_noise(args.epsilon, rate, steps, args.delta)
        print(f"Noise multiplier {sigma:g} meets the target epsilon of {args.epsilon:g}.\n")
    for paragraph in _explain(sigma, rate, steps, args.delta):
        print(textwrap.fill(paragraph, 100, subsequent_indent="    "))


def _printable_noise(target: float, rate: float, steps: int, delta: float) -> float:
    """The noise multiplier for a target, rounded up so that the printed value still meets it."""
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


COMMAND = Command(_USAGE, _FLAGS, _run)
