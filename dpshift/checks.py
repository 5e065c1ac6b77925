"""The error that bad input raises, and the argument checks that every layer shares."""

import contextlib
import csv
import math
import numbers
import re
from collections.abc import Collection
from typing import Any


class DpshiftError(ValueError):
    """The error for bad input. Its message is one line that names the cause and the fix.

    >>> import dpshift
    >>> try:
    ...     dpshift.Plan(num_examples=100, batch_size=10, steps=0, noise_multiplier=1.0)
    ... except dpshift.DpshiftError as error:
    ...     print(error)
    steps must be a whole number, ..., not 0
    """


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    allow_inf: bool = False,
) -> float:
    """Returns `value` as a float if it is a real number within the bounds."""
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    x = float(value) if is_scalar and not isinstance(value, bool) else math.nan
    if (
        (math.isfinite(x) or (allow_inf and x == math.inf))
        and (above is None or x > above)
        and (at_least is None or x >= at_least)
        and (below is None or x < below)
        and (at_most is None or x <= at_most)
    ):
        return x
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(f"{word} {b:g}" for word, b in bounds.items() if b is not None)
    kind = "a finite number" if math.isinf(x) and not allow_inf else "a number"
    raise DpshiftError(f"{name} must be {kind} {wanted}".rstrip() + f", not {value!r}")


def integer(name: str, value: Any, *, at_least: int, at_most: int | None = None) -> int:
    """Returns `value` as an int if it is a whole number within the bounds."""
    try:
        x = number(name, value, at_least=at_least, at_most=at_most)
    except DpshiftError:
        x = math.nan
    if x.is_integer():
        return int(value)
    wanted = f"at least {at_least}" if at_most is None else f"from {at_least} to {at_most:,}"
    raise DpshiftError(f"{name} must be a whole number, {wanted}, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Returns `value` if it is among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise DpshiftError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def parse_number(value: Any) -> Any:
    """Text that spells a number becomes that number. Anything else is left for a check to name."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    return value


def split_list(text: str) -> list[str]:
    """The items of a list as typed: between commas, perhaps quoted, perhaps within brackets."""
    text = " ".join(text.splitlines()).strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    (parts,) = csv.reader([text], skipinitialspace=True)
    return [re.sub(r"^'(.*)'$", r"\1", part.strip()) for part in parts if part.strip()]
