"""Builds the guide that a request's penalties, bans, constraints and tools call for."""

from collections.abc import Mapping
from typing import Any

from callboard.errors import InvalidRequest
from callboard.prompts import Encoded, check_token_ids
from callboard_runtime.engine.guide import (
    BadWords,
    ChoiceGuide,
    Grammar,
    Penalties,
    ReasoningBudget,
    mask_of,
)
from callboard_runtime.parts import ModelParts
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.text.messages import normalize_tools
from callboard_runtime.text.shapes import Shape
from callboard_runtime.text.tools import CallFormat

_ANSWER_CONSTRAINTS = ("json_object", "json_schema", "regex", "grammar")
CONSTRAINTS = frozenset({*_ANSWER_CONSTRAINTS, "tools"})


def _constraints_in(options: Mapping[str, Any]) -> list[str]:
    return [name for name in _ANSWER_CONSTRAINTS if options.get(name, False) is not False]


def shape_of(parts: ModelParts, encoded: Encoded, options: Mapping[str, Any]) -> Shape:
    if len(constraints := _constraints_in(options)) > 1:
        raise InvalidRequest(f"{' and '.join(constraints)} cannot be combined")
    functions = [tool["function"] for tool in normalize_tools(options.get("tools", ()))]
    choice = options.get("tool_choice", "auto")
    named = choice not in ("auto", "none", "required")
    if named or choice == "none":
        functions = [function for function in functions if named and function["name"] == choice]
    if not functions and choice not in ("auto", "none"):
        raise InvalidRequest(f"tool_choice={choice!r:.140} matches nothing in tools")
    syntax = parts.chat.call_syntax if functions and parts.chat else None
    return Shape(
        phase=encoded.phase,
        json_schema={"type": "object"}
        if options.get("json_object")
        else options.get("json_schema"),
        regex=options.get("regex"),
        grammar=options.get("grammar"),
        call_format=CallFormat(syntax, {f["name"]: f for f in functions}) if syntax else None,
        must_call=choice != "auto",
        single_call=named or not options.get("parallel_tool_calls", True),
    )


def build_guide(
    parts: ModelParts, job: Job, shape: Shape, options: Mapping[str, Any]
) -> ChoiceGuide | None:
    """None for a request that draws from the model's logits as they are."""
    vocab_size = parts.info.vocab_size
    rules: dict[str, Any] = {}
    if options["min_tokens"] and job.stop_tokens:
        rules["tokens_before_stop"] = options["min_tokens"]
    if words := options.get("bad_words"):
        tokenizer = parts.require_tokenizer("bad_words")
        spellings = {form for word in words for form in (word, word.lstrip(), " " + word.lstrip())}
        runs = (
            check_token_ids("bad_words", tokenizer.encode(s), vocab_size) for s in spellings if s
        )
        rules["bad_words"] = BadWords(filter(None, runs))
    if (allowed := options.get("allowed_token_ids")) is not None:
        banned = rules["bad_words"].banned_after([]) if words else []
        if not set(allowed).difference(banned, job.stop_tokens if options["min_tokens"] else ()):
            raise InvalidRequest("allowed_token_ids leaves no token to draw")
        rules["allowed"] = mask_of(allowed, vocab_size)
    strengths = [options[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency")]
    if options.get("logit_bias") or strengths != [1, 0, 0]:
        rules["penalties"] = Penalties(job.prompt, options.get("logit_bias", {}), *strengths)
    if "reasoning_budget" in options:
        tokenizer = parts.require_tokenizer("reasoning_budget")
        rules["budget"] = ReasoningBudget(tokenizer, shape.phase, options["reasoning_budget"])
    if shape.constrains_answer or shape.call_format:
        names = _constraints_in(options) + (["tools"] if shape.call_format else [])
        # A ban may rule out the one token that the tokenizer would have used.
        usual_tokens = not {"allowed", "bad_words"} & rules.keys() and not options.get("logit_bias")
        matcher = parts.grammars.matcher(shape, " or ".join(names), usual_tokens)
        rules["grammar"] = Grammar(matcher, parts.grammars.eos_token)
    if "logits_processor" in options:
        rules["processor"] = options["logits_processor"]
    return ChoiceGuide(vocab_size, job.prompt, job.stop_tokens, **rules) if rules else None
