"""Hides the control tokens that a conversation spells out, while its template is rendered.

All that are left in the rendered text are then the template's own.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import groupby
from os.path import commonprefix
from typing import Any

_DIGITS = 6


class Disguise:
    """For one rendering. Each control token becomes a random string and a number."""

    def __init__(self, controls: re.Pattern[str]) -> None:
        self._controls = controls
        self._mark = secrets.token_hex(16)
        self._numbers: dict[str, str] = {}
        self._tokens: dict[str, str] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._tokens)

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.sub(self._hide, value)
        if isinstance(value, Mapping):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        return value

    def remove(self, text: str) -> str:
        return "".join(self.split(text))

    def split(self, text: str) -> list[str]:
        """Text as it was written, and at each odd index a control token of the template's."""
        parts, run = [], []
        # The marks go first, since their characters could complete a control token.
        for index, piece in enumerate(text.split(self._mark)):
            if index:
                run.append(self._tokens.get(piece[:_DIGITS], ""))
            *closed, open_ = self._controls.split(piece[_DIGITS:] if index else piece)
            if closed:
                parts += ["".join([*run, closed[0]]), *closed[1:]]
                run = []
            run.append(open_)
        return [*parts, "".join(run)]

    def _hide(self, found: re.Match[str]) -> str:
        number = self._numbers.setdefault(found[0], f"{len(self._numbers):0{_DIGITS}}")
        self._tokens[number] = found[0]
        return self._mark + number


def pattern_for(tokens: Collection[str]) -> re.Pattern[str]:
    """Captures the longest token at each place. A tree, since there can be thousands."""
    return re.compile(f"({_tree(sorted(tokens)) if tokens else '(?!)'})")


def _tree(words: list[str]) -> str:
    stem = commonprefix(words)  # noqa: RUF071  These are not paths.
    endings = [word[len(stem) :] for word in words if word != stem]
    if not endings:
        return re.escape(stem)
    branches = (_tree(list(group)) for _, group in groupby(endings, lambda ending: ending[0]))
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'?' if words[0] == stem else ''}"
