"""Checks a request against its model and its runtime, and builds all that it needs to run.

Nothing here touches shared state, so it can run on any thread and a refusal disturbs nobody.
"""

import secrets
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import attrs

from callboard.errors import InvalidRequest
from callboard.guides import CONSTRAINTS, build_guide, shape_of
from callboard.options import check_options
from callboard.prompts import Encoded, check_token_ids, encode_prompt, is_token_ids, too_long
from callboard.weights import Weights
from callboard_runtime.parts import ModelParts
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import PAGE_SIZE, Lora, Sampling
from callboard_runtime.scheduling.scheduler import Limits
from callboard_runtime.text.reply import Reply, ReplyStyle

ENDLESS = 2**62
_GREEDY_BELOW = 1e-5
_TOKEN_LISTS = ("stop_token_ids", "allowed_token_ids", "logit_bias")
_SLOW_OPTIONS = {*CONSTRAINTS, *_TOKEN_LISTS, "bad_words"}
_QUICK_TOKENS = 4096


@attrs.frozen
class Ticket:
    """A request that is ready to be admitted."""

    job: Job
    options: dict[str, Any]
    replies: list[Reply]
    prompt: Encoded


def is_quick(prompt: Any, options: Mapping[str, Any]) -> bool:
    """Whether checking this would take the event loop less time than a trip to a thread."""
    short = is_token_ids(prompt) and len(prompt) <= _QUICK_TOKENS
    one_choice = (n := options.get("n")) is None or (type(n) is int and n == 1)
    return short and one_choice and _SLOW_OPTIONS.isdisjoint(options)


@attrs.frozen
class Admission:
    parts: ModelParts
    defaults: Mapping[str, Any]
    limits: Limits
    weights: Weights

    def encode(self, prompt: Any, options: Mapping[str, Any]) -> Encoded:
        unbounded = "window" in options or "truncate_prompt_tokens" in options
        max_length = None if unbounded else self.parts.info.context_length
        return encode_prompt(self.parts, prompt, options, max_length)

    def issue(self, prompt: Any, given: Mapping[str, Any]) -> Ticket:
        info = self.parts.info
        options = {**self.defaults, "seed": secrets.randbits(52), **check_options(given)}
        for name in _TOKEN_LISTS:
            check_token_ids(name, options.get(name, ()), info.vocab_size)
        if options.get("stop"):
            self.parts.require_tokenizer("stop")
        encoded = self.encode(prompt, options)
        job = self._build_job(encoded.token_ids, options)

        shape = shape_of(self.parts, encoded, options)
        guide = build_guide(self.parts, job, shape, options)
        for index in range(options["n"]):
            job.add_choice(
                _sampling(options, index, info.vocab_size), guide and guide.copy(job.prompt.copy())
            )
        style = ReplyStyle(
            starts_text=encoded.is_chat,
            phase=encoded.phase,
            call_format=shape.call_format,
            constrained=shape.constrains_answer,
            stop=tuple(options.get("stop", ())),
        )
        replies = [
            Reply(
                self.parts.tokenizer,
                style,
                _call_id_prefix(options["seed"], len(job.prompt), index),
            )
            for index in range(options["n"])
        ]
        return Ticket(job, options, replies, encoded)

    def _build_job(self, prompt: list[int], options: dict[str, Any]) -> Job:
        if not prompt:
            raise InvalidRequest("the prompt is empty")
        stop_tokens = self.parts.info.eos_token_ids.union(options.get("stop_token_ids", ()))
        self._check_model_allows(options)
        lora = self._lora(options)
        job = Job(
            prompt,
            max_tokens=ENDLESS,
            stop_tokens=frozenset() if options["ignore_eos"] else stop_tokens,
            priority=options["priority"],
            namespace=_namespace(lora, options.get("cache_salt")),
            lora=lora,
            window=options.get("window"),
            may_draft=options["n"] == 1 and "logits_processor" not in options,
        )
        job.max_tokens = self._max_tokens(job, options)
        if job.max_tokens < ENDLESS:
            options["max_tokens"] = job.max_tokens
        if options["min_tokens"] > job.max_tokens:
            raise InvalidRequest(
                f"min_tokens={options['min_tokens']} exceeds max_tokens, which is {job.max_tokens}"
            )
        if (first := options.get("prompt_logprobs_from")) is not None:
            if first >= len(prompt):
                raise InvalidRequest(
                    f"prompt_logprobs_from={first} is past the prompt of {len(prompt)} tokens"
                )
            job.score_from = first if 0 <= first < len(prompt) - 1 else None
        return job

    def _check_model_allows(self, options: Mapping[str, Any]) -> None:
        if "window" in options and self.parts.info.backend == "transformers":
            raise InvalidRequest("window: a model that runs through transformers cannot keep one")
        if not (slots := self.limits.states):
            return
        if "window" in options:
            raise InvalidRequest(
                "window: the model or its draft model has a recurrent state, which cannot forget"
            )
        if options["n"] > slots:
            raise InvalidRequest(
                f"n={options['n']} can never fit the cache, which holds {slots} recurrent states "
                "(kv_cache_bytes)"
            )

    def _lora(self, options: dict[str, Any]) -> Lora | None:
        if "adapter" in options:
            return self.weights.lora(options["adapter"], options.setdefault("adapter_scale", 1.0))
        if "adapter_scale" in options:
            raise InvalidRequest("adapter_scale needs an adapter")
        return None

    def _max_tokens(self, job: Job, options: Mapping[str, Any]) -> int:
        length, context = len(job.prompt), self.parts.info.context_length
        asked: int = options.get("max_tokens", ENDLESS)
        if job.window is None:
            if length + (asked > 0) > context:
                raise InvalidRequest(too_long(f"{length} tokens", context))
            asked = min(asked, context - length)
        elif job.window.budget > context:
            raise InvalidRequest(f"window: the budget exceeds the context of {context} tokens")

        room = self.room_in_cache(job, options["n"])
        if "max_tokens" not in options and job.window is None:
            asked = min(asked, max(room, 1))
        # Any more than this may never be asked for, since a stop can come first.
        unstoppable = (
            not job.stop_tokens and "stop" not in options and CONSTRAINTS.isdisjoint(options)
        )
        certain = asked if unstoppable or job.window else min(asked, options["min_tokens"])
        if room < max(certain, 1):
            raise InvalidRequest(
                f"the request can never fit the KV cache, which holds "
                f"{self.limits.pages * PAGE_SIZE} tokens (kv_cache_bytes): "
                f"its prompt has {length}, and max_tokens is {asked}"
            )
        return asked

    def room_in_cache(self, job: Job, choices: int) -> int:
        """The most tokens that each choice could draw, if the job had the cache to itself."""
        if job.pages_to_reach([ENDLESS] * choices) <= self.limits.pages:
            return ENDLESS
        shared = job.pages_to_reach([])
        each = shared + (self.limits.pages - shared) // choices
        return each * PAGE_SIZE - len(job.prompt) + 1  # The last token is never computed.


def _namespace(lora: Lora | None, salt: str | None) -> bytes:
    """New weights need no part in it, since they come with a new cache."""
    return repr((lora and (lora.serial, lora.scale), salt)).encode()


def _sampling(options: Mapping[str, Any], index: int, vocab_size: int) -> Sampling:
    temperature = options["temperature"]
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_k=options["top_k"] if 0 < options["top_k"] < vocab_size else 0,
        top_p=options["top_p"],
        min_p=options["min_p"],
        seed=options["seed"] + index,
        top_logprobs=min(options.get("logprobs", 0), vocab_size),
    )


def _call_id_prefix(seed: int, prompt_length: int, index: int) -> str:
    """Repeatable like the rest of a reply, and different in each turn of a conversation."""
    return "call_" + blake2b(f"{seed + index} {prompt_length}".encode(), digest_size=8).hexdigest()
