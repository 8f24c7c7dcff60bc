"""`callboard generate`, `callboard chat` and the demo, as processes on the real model."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import callboard
from callboard.cli import app
from tests.support import SMOL, user

COMMAND = [sys.executable, "-m", "callboard"]


@pytest.mark.trio
async def test_generate_answers_through_the_chat_template(smol):
    async with callboard.open_runtime(smol) as runtime:
        expected = await runtime.generate(user("Name a river."), temperature=0, max_tokens=12)
    arguments = ["generate", "--model", SMOL, "--temperature", "0", "--max-tokens", "12"]
    for prompt, stdin in ("Name a river.", None), ("-", "\ufeffName a river."):
        done = CliRunner().invoke(app, [*arguments, "--device", "cpu", prompt], input=stdin)
        assert (done.exit_code, done.stdout, done.stderr) == (0, expected.text + "\n", "")


def test_generate_takes_quantised_weights():
    arguments = ["generate", "--model", SMOL, "--temperature", "0", "--max-tokens", "24"]
    plain, rounded = (
        CliRunner().invoke(app, [*arguments, *extra, "What is the capital of France? Why?"]).stdout
        for extra in ([], ["--quantize", "int4"])
    )
    assert "Paris" in rounded
    assert rounded != plain


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "./nowhere", "Hi"], "nowhere"),
        (["--model", SMOL, ""], "empty"),
        (["--model", SMOL, "--quantize", "int3", "Hi"], "quantize"),
        (["--model", SMOL, "--temperature", "nan", "Hi"], "temperature"),
    ],
)
def test_generate_reports_bad_input_in_one_line(arguments, cause):
    done = CliRunner().invoke(app, ["generate", *arguments])
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on():
    with subprocess.Popen(
        [*COMMAND, "chat", "--model", SMOL, "--temperature", "0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as chat:
        chat.stdin.write(b"Write a very long story about a dragon.\n")
        chat.stdin.flush()
        os.read(chat.stdout.fileno(), 1)
        chat.send_signal(signal.SIGINT)
        while b"stopped" not in (line := chat.stderr.readline()):
            assert line
        out, _ = chat.communicate(b"What is the capital of France?\n")
    assert chat.returncode == 0
    assert b"Paris" in out


def test_the_demo_streams_cancels_pauses_and_resumes():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    out = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    states = [line for line in out.splitlines() if line.startswith("│")][:4]
    assert [line.split()[1::2] for line in states[:2]] == [
        ["started"] * 4,
        ["paused"] * 3 + ["cancelled"],
    ]
    assert [line.count("resumed") + line.count("finished") for line in states[2:]] == [3, 3]
