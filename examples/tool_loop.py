"""Lets a model call functions until it can answer: `python examples/tool_loop.py [MODEL]`.

The model's chat template has to take tools, as those of Qwen and Llama 3.1 or later do.
"""

import json
import sys
from typing import Any

import anyio

import callboard

MODEL = "Qwen/Qwen3-0.6B"
MAX_ROUNDS = 6
PRICES = {"apple": 40, "pear": 55, "melon": 210}


def price_in_cents(fruit: str) -> int:
    return PRICES[fruit]


def multiply(a: int, b: int) -> int:
    return a * b


def describe(name: str, description: str, **properties: Any) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"name": name, "description": description, "parameters": parameters}


FUNCTIONS: dict[str, Any] = {"price_in_cents": price_in_cents, "multiply": multiply}
TOOLS = [
    describe("price_in_cents", "The price of one fruit.", fruit={"enum": list(PRICES)}),
    describe("multiply", "The product of a and b.", a={"type": "integer"}, b={"type": "integer"}),
]


async def answer(runtime: callboard.Runtime, question: str) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for _ in range(MAX_ROUNDS):
        result = await runtime.generate(messages, tools=TOOLS, max_tokens=2048)
        if result.finish_reason != "stop":
            raise RuntimeError("the reply was cut short, and a call in it may be incomplete")
        if not result.tool_calls:
            return result.text
        messages.append(result.choices[0].message)
        for call in result.tool_calls:
            # The name and the arguments were constrained as they were drawn, so they fit.
            value = FUNCTIONS[call.name](**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) = {value}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(value)})
    raise RuntimeError(f"the model was still calling tools after {MAX_ROUNDS} rounds")


async def main(model: callboard.Model | str) -> None:
    async with callboard.open_runtime(model) as runtime:
        print(await answer(runtime, "How many cents do 17 pears cost?"))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)
