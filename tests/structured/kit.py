"""Templates, tools and drafters that the tests of structured output share."""

import random

import callboard
from callboard.testing import ScriptedModel
from tests.support import user

LLAMA_TEMPLATE = """\
{%- if tools %}
    {{- '<|start_header_id|>Reply {"name": ..., "parameters": ...} to call: ' + tools | tojson }}
{%- endif %}
{%- for message in messages %}{{ '<|start_header_id|>' + message.content }}{% endfor %}
{{- '<|start_header_id|>assistant' }}
{%- if enable_thinking %}<think>{% elif enable_thinking is defined %}<think></think>{% endif %}
"""

TAGGED_TEMPLATE = """\
{%- if tools %}{{ '<|start|>' + tools | tojson + '<|end|>' }}{% endif %}
{%- for message in messages %}
    {{- '<|start|>' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' + key + '>\\n' + value | string + '\\n</parameter>\\n' }}
        {%- endfor %}
        {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{{- '<|start|>' }}{% if enable_thinking %}<think>{% endif %}
"""

QUESTION = user("Well?")
BOOLEAN = {"type": "boolean"}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TOOLS = [
    {"name": "count", "parameters": closed(n={"type": "integer", "minimum": 0, "maximum": 99})},
    {"name": "count_all"},
    {"name": "say", "parameters": closed(s={"type": "string", "maxLength": 12})},
]
WIDE_TOOL = {
    "name": "wide",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "Any text"},
            "maybe": {"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
            "unit": {"$ref": "#/$defs/unit"},
            "flag": {"type": ["boolean", "null"]},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "a/b é": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
            "anything": True,
        },
        "required": ["text"],
        "$defs": {"unit": {"type": "string", "enum": ["km", 'a"\n', "None"]}},
    },
}


def tagged_call(name, arguments):
    lines = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(lines)}</function>\n</tool_call>"


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama_call(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def calls_of(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]


async def reply_to(script, *, template=None, prompt=QUESTION, **options):
    """What comes of a model that says `script` wherever the options let it."""
    model = ScriptedModel(script, **({"chat_template": template} if template else {}))
    async with callboard.open_runtime(model) as runtime:
        return await runtime.generate(prompt, **{"max_tokens": 400, **options})


class FixedDrafter:
    """Proposes what `guess` makes of the number of tokens drawn so far."""

    def __init__(self, guess, needs_last_token=True):
        self.guess = guess
        self.needs_last_token = needs_last_token

    def propose(self, sequence, limit, batch):
        drawn = len(sequence.tokens) + sequence.pending - len(sequence.job.prompt)
        return list(self.guess(sequence, drawn))[:limit]

    def observe(self, sequence, drafted, accepted):
        pass

    def forget(self, sequence):
        pass

    def install(self, monkeypatch):
        monkeypatch.setattr("callboard.runtime.NgramDrafter", lambda free_rows: self)


def fallible_oracle(answers, seed, vocab_size):
    """Knows each prompt's tokens, and drafts runs of any length with a mistake here and there."""
    draws = random.Random(seed)

    def guess(sequence, drawn):
        # Past the answer's end it goes on with anything, so that endings fall inside rounds.
        truth = [*answers[tuple(sequence.job.prompt)], *range(48, 64)]
        run = truth[drawn : drawn + draws.choice([0, 1, 2, 5, 15])]
        return [draws.randrange(vocab_size) if draws.random() < 0.1 else token for token in run]

    return FixedDrafter(guess, needs_last_token=False)
