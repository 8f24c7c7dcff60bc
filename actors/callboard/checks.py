"""Checks for options and settings. Each returns a value in normal form, or says what it needs."""

import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, get_type_hints

from callboard_runtime.errors import InvalidRequest

Check: TypeAlias = Callable[[Any], Any]


class Unfit(Exception):
    """Its text completes the sentence "x must be ..."."""


def checks_of(declaration: type) -> dict[str, Check]:
    """The check that each field of a TypedDict is `Annotated` with."""
    hints = get_type_hints(declaration, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def apply_checks(given: Mapping[str, Any], checks: Mapping[str, Check], noun: str) -> Any:
    """The values that were given, checked and copied. None counts as not given."""
    checked = {}
    for name, value in given.items():
        if name not in checks:
            from difflib import get_close_matches

            hint = "".join(
                f"; did you mean {close}?" for close in get_close_matches(name[:99], checks, 1)
            )
            raise InvalidRequest(f"unknown {noun} {name!r:.100}{hint}")
        if value is not None:
            try:
                checked[name] = checks[name](value)
            except Unfit as needed:
                raise InvalidRequest(f"{name} must be {needed}, not {_describe(value)}") from None
            except (OverflowError, TypeError, ValueError) as error:  # As NumPy's arrays do.
                raise InvalidRequest(f"{name} cannot be {_describe(value)}: {error}") from error
    return checked


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if abs(x) < 2**99 else "a huge integer"  # Python refuses to spell some.


_describe = _Brief().repr


def integer(low: int, high: int = 2**62) -> Check:
    def check(value: Any) -> int:
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Integral)
            or not low <= int(value) <= high
        ):
            raise Unfit(f"an integer from {low}" + (f" to {high}" if high != 2**62 else ""))
        return int(value)

    return check


def number(low: float, high: float = math.inf) -> Check:
    def check(value: Any) -> float:
        is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_real and low <= float(value) <= min(high, 1e300):
            return float(value)
        limit = f" and at most {high:g}" if high < math.inf else ""
        raise Unfit(f"a finite number of at least {low:g}{limit}")

    return check


def instance(kind: Any, description: str) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise Unfit(description)
        return value

    return check


flag = instance(bool, "True or False")


def text(longest: int, shortest: int = 1) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or not shortest <= len(value) <= longest:
            raise Unfit(f"text of {shortest} to {longest} characters")
        return value

    return check


def each(item: Check, most: int) -> Check:
    """A list of items. A lone string is taken as a list of one."""

    def check(value: Any) -> list[Any]:
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, Collection) or isinstance(values, Mapping | bytes):
            raise Unfit("a list")
        if len(values) > most:
            raise Unfit(f"a list of at most {most} items")
        try:
            return [item(one) for one in values]
        except Unfit as needed:
            raise Unfit(f"a list in which each item is {needed}") from None

    return check
