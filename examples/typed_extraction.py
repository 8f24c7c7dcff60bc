"""Reads a booking out of a message, as a typed object: `python examples/typed_extraction.py`."""

from typing import Literal

import anyio
import pydantic

import callboard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGE = "Hello, this is Maria Okafor. I would like a table for 4 people on Friday."


class Booking(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=40)
    people: int = pydantic.Field(ge=1, le=20)
    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


async def extract(runtime: callboard.Runtime, message: str) -> Booking:
    # The schema limits what the model can write. Only the prompt tells it what is wanted.
    question = f"{message}\n\nGive the name, the number of people and the day as JSON."
    result = await runtime.generate(
        [{"role": "user", "content": question}], json_schema=Booking, temperature=0
    )
    return Booking.model_validate_json(result.text)


async def main() -> None:
    async with callboard.open_runtime(MODEL) as runtime:
        print(repr(await extract(runtime, MESSAGE)))


if __name__ == "__main__":
    anyio.run(main)
