"""Valid requests, and ways to spoil them, for the fuzz tests."""

from tests.mutation import ODD_VALUES, corrupt, mutate

_ODD_JSON = [
    *ODD_VALUES,
    *(33, 257, 2**63, 2**64 - 1, -(2**63), -0.0, 1.0, 2.0, 1e-6, 1e6, 1e39, float(2**53)),
    *(" ", "-1", "é🦊", "\u2028", "<|end|>", "</think>", "{}", "none", "required", "text", "tool"),
    *([""], [0], [1, 2], [-1], [True], [{}], [[1], "a"], ["\ud800"]),
    *({"": None}, {"type": []}, {"type": "text"}, {"1": 1}, {"-1": "a"}, {"\ud800": {}}),
]
_ODD_BYTES = [b"\\", b"\xef\xbb\xbf", b"\r", b"\n", b"[" * 5000, b"9" * 5000, b"\xed\xa0\x80", b""]


def odd_request(draws, samples):
    """A sample with some fields of another, and usually some odd values."""
    borrowed = {name: v for name, v in draws.choice(samples).items() if draws.random() < 0.4}
    fields = draws.choice(samples) | borrowed
    return mutate(draws, fields, values=_ODD_JSON) if draws.random() < 0.7 else fields


def odd_bytes(draws, data):
    if draws.random() < 0.5:
        return corrupt(draws, data)
    start = draws.randrange(len(data) + 1)
    return data[:start] + draws.choice(_ODD_BYTES) + data[start + draws.choice([0, 1, 5]) :]


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTION = {"name": "f", "description": "Counts.", "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
CONVERSATION = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]
OPTIONS = [
    {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 2},
    {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "min_tokens": 2},
    {"stop": ["l", "xy"], "stop_token_ids": [5], "ignore_eos": True, "stream_interval": 2},
    {"allowed_token_ids": [49, 50, 257], "bad_words": ["2"], "logit_bias": {"49": 1}},
    {"truncate_prompt_tokens": 2, "cache_salt": "s", "priority": 1, "timeout": 99, "label": "l"},
    {"window": {"sinks": 1, "budget": 20}, "max_tokens": 3},
    {"regex": "[0-9]{2}"},
    {"grammar": 'start: "a" | "b"'},
    {"json_schema": SCHEMA},
    {"json_object": True},
]
"""As JSON spells them. Each goes with any prompt."""
