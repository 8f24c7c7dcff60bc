"""A small trio application: a line-based help desk with one conversation for each connection.

Run it with `python examples/help_desk/help_desk.py`, and talk to it with `nc 127.0.0.1 7000`.
Its integration tests, beside it, need no model and take no real time.
"""

from collections.abc import AsyncIterator
from functools import partial

import trio

import callboard

ANSWER_SECONDS = 30
LONGEST_LINE = 4096


async def read_lines(stream: trio.abc.ReceiveStream) -> AsyncIterator[str]:
    pending = b""
    async for data in stream:
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            yield line.decode(errors="replace").strip()
        if len(pending) > LONGEST_LINE:
            return


async def answer(session: callboard.Session, question: str, stream: trio.abc.SendStream) -> None:
    ending = "\n"
    try:
        with trio.fail_after(ANSWER_SECONDS):
            async with session.stream(question, max_tokens=200) as turn:
                async for event in turn:
                    if isinstance(event, callboard.Delta):
                        await stream.send_all(event.text.encode())
    except trio.TooSlowError:
        ending = " [too slow]\n"
    except callboard.CallboardError:
        ending = " [unavailable]\n"
    await stream.send_all(ending.encode())


async def serve_client(runtime: callboard.Runtime, stream: trio.abc.Stream) -> None:
    async with stream, runtime.session(system="You are a help desk. Be brief.") as session:
        try:
            async for question in read_lines(stream):
                await answer(session, question, stream)
        except trio.BrokenResourceError:
            return  # The client has left, and leaving the turn has stopped its work.


async def main() -> None:
    async with callboard.open_runtime("HuggingFaceTB/SmolLM2-135M-Instruct") as runtime:
        print("Listening on 127.0.0.1:7000")
        await trio.serve_tcp(partial(serve_client, runtime), 7000, host="127.0.0.1")


if __name__ == "__main__":
    trio.run(main)
