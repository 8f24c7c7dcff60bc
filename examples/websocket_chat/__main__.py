import argparse
import contextlib

import hypercorn
import hypercorn.trio
import trio

import callboard
from examples.websocket_chat.app import build


async def main(model: str, port: int) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{port}"]
    config.websocket_max_message_size = 2**20
    async with callboard.open_runtime(model) as runtime:
        await hypercorn.trio.serve(build(runtime), config)


parser = argparse.ArgumentParser(description="Chat with a model in a browser.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--port", type=int, default=8000)
arguments = parser.parse_args()
with contextlib.suppress(KeyboardInterrupt):
    trio.run(main, arguments.model, arguments.port)
