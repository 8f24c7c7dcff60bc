import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from typer.testing import CliRunner

from callboard.cli import app
from tests.service.harness import (
    COMPLETIONS,
    ENDLESS,
    LOCAL_ONLY,
    events_in,
    raw_post,
    scripted_command,
)


@contextmanager
def server(model, *arguments, env=None):
    command = scripted_command(model, "serve", "--port", 0, *arguments)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, **LOCAL_ONLY) as http:
                yield process, http
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def stream(http, **fields):
    return http.stream("POST", COMPLETIONS, json={"prompt": "hi", "stream": True, **fields})


def test_sigterm_lets_a_request_finish():
    with server("'x' * 50, tick_seconds=0.01") as (process, http), stream(http) as response:
        process.terminate()
        *chunks, done = events_in(response.read().decode())
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == ("x" * 50, "[DONE]")


@pytest.mark.parametrize("seconds", [0, 600])
def test_the_drains_end_or_a_second_signal_aborts_with_an_error_event(seconds):
    with (
        server("tick_seconds=0.05", "--drain-seconds", seconds) as (process, http),
        stream(http, **ENDLESS) as response,
    ):
        process.terminate()
        assert "draining" in process.stderr.readline()
        if seconds:
            process.send_signal(signal.SIGINT)
        assert events_in(response.read().decode())[-1]["error"]["code"] == "aborted_522"


def test_a_client_that_has_stopped_reading_does_not_hold_up_the_exit():
    fields = {"prompt": "hi", "stream": True, "logprobs": 32, "n": 8, **ENDLESS}
    with socket.socket() as reader, server("", "--drain-seconds", 0) as (process, http):
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", http.base_url.port))
        reader.sendall(raw_post(COMPLETIONS, fields))
        while "callboard_paused 1.0" not in http.get("/metrics").text:
            pass
        process.terminate()


def test_keys_come_from_the_environment():
    with server("", env={"CALLBOARD_API_KEY": "one two"}) as (process, http):
        for key, status in (("one", 200), ("two", 200), ("three", 401)):
            response = http.get("/v1/models", headers={"authorization": f"Bearer {key}"})
            assert response.status_code == status
        process.terminate()


def test_mistakes_are_reported_before_a_model_loads(monkeypatch):
    def refusal(*arguments):
        result = CliRunner().invoke(app, ["serve", "--model", "unused", *arguments])
        assert result.exit_code == 1
        return result.stderr

    monkeypatch.delenv("CALLBOARD_API_KEY", raising=False)
    monkeypatch.delattr("callboard.load_model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("--port", str(taken.getsockname()[1]))
    monkeypatch.delattr("socket.create_server")
    assert "needs --api-key" in refusal("--host", "0.0.0.0")
    assert "a key must be" in refusal("--host", "0.0.0.0", "--api-key", "")


def test_only_serve_needs_the_extra(tmp_path):
    (tmp_path / "in").write_text('{"prompt": "hi"}')

    def run(*arguments):
        command = scripted_command("", *arguments)
        extra = ["starlette", "hypercorn", "prometheus_client"]
        command[2] = f"import sys; sys.modules.update(dict.fromkeys({extra}))\n{command[2]}"
        return subprocess.run(command, capture_output=True, text=True)

    assert run("generate", "hi").stdout == "Hello!\n"
    assert run("batch", tmp_path / "in", tmp_path / "out").returncode == 0
    assert run("serve").stderr == "error: serving needs callboard's `serve` extra\n"
