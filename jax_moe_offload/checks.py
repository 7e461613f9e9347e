"""Checks of options, with errors that name the value and what would do."""

import math
import numbers


def check_count(name: str, value: object, least: int, most: float = math.inf) -> int:
    """Returns the option `name` if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name}={value!r:.100} is not valid; give a whole number {_span(least, most)}")
    return int(value)


def check_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    """Returns the option `name` if it is a finite number from `least` to `most`."""
    try:
        number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and least <= number <= most):
        raise ValueError(f"{name}={value!r:.100} is not valid; give a number {_span(least, most)}")
    return number


def check_choice(name: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not available; use one of {choices}")


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"
