"""Refuses, with a `ValueError`, constraints that llguidance's own limits would let through.

It follows references by recursion, and a chain of a thousand overflows its thread's stack, which
kills the process. No chain passes through a definition twice, so counting them bounds the depth.
Each pattern that joins an intersection doubles the time to compile it, so those are counted too.
An object's optional properties make each token's mask slower by the square of their number.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_BYTES = 2**18
MAX_DEPTH = 1200
MAX_INTERSECTED = 12
MAX_OPTIONAL = 1000
_TOO_LARGE = f"it is larger than the limit of {MAX_BYTES} bytes"
_TOO_TANGLED = f"it may intersect more than {MAX_INTERSECTED} patterns"
_LITERALS = re.compile(r'"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])++/?|(?:#|//).*')
_BRANCHES = ("$ref", "anyOf", "oneOf")
_PATTERN_HOLDERS = (
    "pattern",
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "prefixItems",
)


def check_size(source: str) -> None:
    if len(source) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)


def check_grammar(grammar: str) -> None:
    check_size(grammar)
    if len(re.findall(r":+|[(\[]", grammar)) > MAX_DEPTH:
        raise ValueError(f"it has more than {MAX_DEPTH} rules and groups")
    if _LITERALS.sub("", grammar).count("&") >= MAX_INTERSECTED:
        raise ValueError(_TOO_TANGLED)
    for inline in re.finditer(r"%json\s*(?=\{)", grammar):
        check_schema(json.JSONDecoder().raw_decode(grammar, inline.end())[0])


def check_schema(schema: Mapping[str, Any]) -> None:
    depths: dict[tuple[int, str], int] = {}
    patterns, intersections = set(), 0
    for node, depth, scope in _objects_in(schema):
        if isinstance(target := node.get("$ref"), str):
            depths[scope, target] = max(depth, depths.get((scope, target), 0))
        if isinstance(pattern := node.get("pattern"), str):
            patterns.add(pattern)
        if _optional_properties(node) > MAX_OPTIONAL:
            raise ValueError(f"an object has more than {MAX_OPTIONAL} optional properties")
        operands = sum(key in node for key in _BRANCHES)
        operands += any(key in node for key in _PATTERN_HOLDERS)
        if isinstance(members := node.get("allOf"), list | tuple):
            operands += len(members)
        intersections += max(0, operands - 1)
    if sum(depths.values()) > MAX_DEPTH:
        raise ValueError(f"its {len(depths)} different $ref targets are too many, or lie too deep")
    if min(len(patterns), intersections + 1) > MAX_INTERSECTED:
        raise ValueError(_TOO_TANGLED)


def _optional_properties(node: Mapping[str, Any]) -> int:
    properties, required = node.get("properties"), node.get("required")
    listed = required if isinstance(required, list | tuple) else ()
    needed = {name for name in listed if isinstance(name, str)}
    return len(properties.keys() - needed) if isinstance(properties, Mapping) else 0


def _objects_in(schema: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], int, int]]:
    """Each object with its depth and its scope, since an `$id` changes what references mean."""
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    values = 0
    while pending:
        value, depth, scope = pending.pop()
        if isinstance(value, Mapping):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                scope = id(value)
            yield value, depth, scope
            value = list(value.values())
        if isinstance(value, list | tuple):
            values += len(value)
            if values > MAX_BYTES // 2:  # This also ends a schema that contains itself.
                raise ValueError(_TOO_LARGE)
            pending += ((item, depth + 1, scope) for item in value)
