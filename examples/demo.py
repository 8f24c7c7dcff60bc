"""Four answers stream at once. One is cancelled, and the runtime pauses and resumes the others."""

import trio
from rich.live import Live
from rich.table import Table
from rich.text import Text

import callboard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about a river.",
    "How do I make a cup of tea?",
    "Tell me a very long story.",
]


class Answer:
    def __init__(self, question: str) -> None:
        self.question = question
        self.text = ""
        self.states = ["started"]
        self.scope = trio.CancelScope()

    async def stream(self, runtime: callboard.Runtime) -> None:
        chat = [{"role": "user", "content": self.question}]
        with self.scope:
            async with runtime.stream(
                chat, min_tokens=80, max_tokens=120, temperature=0.3
            ) as request:
                async for event in request:
                    match event:
                        case callboard.Delta(text=text):
                            self.text += text
                        case callboard.Paused():
                            self.states.append("paused")
                        case callboard.Resumed():
                            self.states.append("resumed")
                        case callboard.Finished():
                            self.states.append("finished")
        if self.scope.cancelled_caught:
            self.states.append("cancelled")


def board(answers: list[Answer]) -> Table:
    table = Table(*(answer.question for answer in answers), expand=True, show_lines=True)
    table.add_row(*("\n".join(answer.states) for answer in answers), style="bold")
    table.add_row(*(Text(answer.text) for answer in answers))
    return table


async def after_ticks(runtime: callboard.Runtime, ticks: int) -> None:
    while runtime.statistics().forward_passes < ticks:  # noqa: ASYNC110
        await trio.sleep(0.005)


async def main() -> None:
    print("Loading. The first run downloads the model and compiles the kernels.")
    answers = [Answer(question) for question in QUESTIONS]
    async with callboard.open_runtime(MODEL, speculate=False) as runtime:
        with Live(get_renderable=lambda: board(answers), refresh_per_second=20):
            async with trio.open_nursery() as nursery:
                for answer in answers:
                    nursery.start_soon(answer.stream, runtime)
                await after_ticks(runtime, 20)
                answers[-1].scope.cancel()
                await after_ticks(runtime, 40)
                await runtime.pause()
                await trio.sleep(1.5)
                runtime.resume()
        counts = runtime.statistics()
        print(f"\n{counts.tokens_generated} tokens in {counts.forward_passes} forward passes.")


if __name__ == "__main__":
    trio.run(main)
