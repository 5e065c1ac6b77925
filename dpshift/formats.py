"""How privacy figures are written for people."""

import decimal
import math

# From here on the bound allows an attacker to be right more than 99.99% of the time.
WEAK_EPSILON = 10


def upper_bound(value: float, digits: int = 4) -> str:
    """Rounds up to `digits` significant digits, so that what is printed is still a bound."""
    if not math.isfinite(value):
        return str(value)
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    rounded = float(context.create_decimal(repr(float(value))))
    return f"{rounded:,.0f}" if 10**digits <= rounded < 1e7 else f"{rounded:.{digits}g}"
