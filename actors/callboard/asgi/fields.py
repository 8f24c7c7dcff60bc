"""Reads a JSON object so that each field is either used or refused by name."""

import json
from typing import Any, NoReturn, TypeVar

from callboard import InvalidRequest

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "an integer", str: "text", list: "a list", dict: "an object"}


class Fields:
    """Reading a field removes it. Null means the same as leaving one out."""

    def __init__(self, content: Any, path: str = "") -> None:
        if not isinstance(content, dict):
            raise InvalidRequest(f"{path} must be an object")
        self.unread = {name: value for name, value in content.items() if value is not None}
        self._prefix = path and f"{path}."

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise InvalidRequest(f"{self._prefix}{name:.100} {reason}")

    def take(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.unread.pop(name, None)
        if value is not None and kind is not object and type(value) is not kind:
            self.refuse(name, f"must be {_KINDS[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            self.refuse(name, "is required")
        return value

    def nested(self, name: str) -> "Fields":
        return Fields(self.unread.pop(name, {}), self._prefix + name)

    def one_of(self, name: str, *supported: T) -> T | None:
        value: T | None = self.unread.pop(name, None)
        if value is not None and value not in supported:
            listed = " or ".join(map(json.dumps, supported))
            self.refuse(name, f"is supported only as {listed}")
        return value

    def discard(self, *names: str) -> None:
        """For fields that say something about a request, and ask nothing of it."""
        for name in names:
            self.unread.pop(name, None)

    def unsupported(self, *names: str, reason: str = "is not supported") -> None:
        for name in names:
            if name in self.unread:
                self.refuse(name, reason)

    def finish(self) -> None:
        self.unsupported(*self.unread)
