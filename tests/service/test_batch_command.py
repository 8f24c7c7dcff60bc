import fcntl
import json
import subprocess
import time
import tracemalloc

import pytest
from typer.testing import CliRunner

from callboard.cli import app, batch_queue
from callboard.testing import NOT_FINITE, ScriptedModel
from tests.mutation import rounds
from tests.samples import CONVERSATION, OPTIONS, odd_bytes, odd_request
from tests.service.harness import scripted_command
from tests.support import user


class Batch:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.model = ScriptedModel(str.upper)

    def write(self, *requests):
        self.source.write_text("".join(json.dumps(request) + "\n" for request in requests))

    def invoke(self, *arguments):
        paths = [str(self.source), str(self.target)]
        return CliRunner().invoke(app, ["batch", "--model", "scripted", *paths, *arguments])

    def run(self, *arguments, status=0):
        result = self.invoke(*arguments)
        assert result.exit_code == status, result.stderr or result.exception
        return result.stderr

    def records(self):
        return list(map(json.loads, filter(None, self.target.read_text("utf-8").splitlines())))

    def texts(self):
        return [record.get("text") for record in self.records()]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    batch = Batch(tmp_path)
    monkeypatch.setattr("callboard.load_model", lambda *_, **__: batch.model)
    return batch


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def test_records_come_in_input_order_with_each_lines_options(batch):
    batch.write(
        {"prompt": "the slowest", "id": "a", "max_tokens": 99.0, "seed": 5},
        {"messages": user("hi")},
        {"prompt": [97], "n": 2, "logprobs": 1, "max_tokens": None},
        {"prompt": "é\u2028", "max_tokens": 9, "id": "\ud800"},
    )
    assert "4/4" in batch.run("--max-tokens", "3")
    first, chat, twice, odd = batch.records()
    assert first | {"digest": ""} == {
        "line": 1,
        "digest": "",
        "id": "a",
        "text": "THE SLOWEST",
        "finish_reason": "stop",
        "matched": 257,
        "usage": {"prompt_tokens": 11, "cached_tokens": 0, "output_tokens": 12},
        "seed": 5,
    }
    assert (chat["text"], chat["finish_reason"]) == ("<|S", "length")
    assert [(c["text"], c["top_logprobs"][0]) for c in twice["choices"]] == [
        ("A", {"65": -0.5})
    ] * 2
    assert (odd["text"], odd["id"]) == ("É\u2028", "\ud800")


def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(batch):
    batch.model.script(lambda prompt: [NOT_FINITE] if prompt == "nan" else prompt)
    bad = {
        b"{": "JSON",
        b"[1]": "object",
        b'{"prompt": "\xff"}': "UTF-8",
        b'{"text": "a"}': "prompt or messages",
        b'{"messages": [1]}': "messages",
        b'{"prompt": "a", "temprature": 1}': "temperature",
        b'{"prompt": "a", "logits_processor": "f"}': "logits_processor",
        b'{"prompt": "nan"}': "523",
        b'{"prompt": "' + b"x" * 2**24 + b'"}': "longer",
    }
    batch.source.write_bytes(b"\n".join([b"", *bad, b'{"prompt": "good"}']))
    report = batch.run(status=3)
    *failed, good = batch.records()
    for number, (record, cause) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert record["line"] == number
        assert cause in record["error"]
        assert f"line {number}: {record['error']}" in report
    assert (good["line"], good["text"]) == (len(bad) + 2, "good")
    assert f"1 answered, {len(bad)} failed" in batch.run(status=3)


def test_a_bom_crlf_and_blank_lines_read_like_a_clean_file(batch):
    batch.write(*prompts("a", "b"))
    batch.run()
    clean = batch.records()
    batch.target.unlink()
    batch.source.write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n \t\r\n{"prompt": "b"}\r\n\r\n')
    batch.run()
    assert batch.texts() == ["A", "B"]
    assert [r["digest"] for r in batch.records()] == [r["digest"] for r in clean]


def test_a_run_goes_on_from_wherever_its_output_was_cut(batch):
    batch.write(*[{"prompt": text, "seed": 0} for text in ("a", "é", "c")])
    batch.run()
    whole = batch.target.read_bytes()
    ends = [i for i, byte in enumerate(whole) if byte == ord("\n")]
    for size in {*range(0, len(whole), 13), *ends, *(end + 1 for end in ends)}:
        batch.target.write_bytes(whole[:size])
        batch.model.prompts.clear()
        batch.run()
        assert batch.target.read_bytes() == whole
        assert len(batch.model.prompts) == 3 - whole[:size].count(b"\n")


def test_a_killed_run_loses_and_doubles_nothing(batch):
    texts = [f"line {i}" for i in range(300)]
    batch.write(*prompts(*texts))
    slow = scripted_command("str.upper, tick_seconds=0.02", "batch", batch.source, batch.target)
    with subprocess.Popen([*slow, "--max-running", "2"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (batch.target.exists() and batch.target.read_bytes()):
            time.sleep(0.01)
        process.kill()
    done = batch.target.read_bytes().count(b"\n")
    assert 0 < done < 300
    batch.run()
    assert batch.texts() == [text.upper() for text in texts]
    assert len(batch.model.prompts) == 300 - done


def test_a_failed_engine_stops_the_run_and_records_nothing_of_it(batch):
    batch.write(*prompts("a", "a longer one"))
    batch.model.fail_ticks(RuntimeError("no memory"), after=5, times=4)
    assert "no memory" in batch.run(status=1)
    assert batch.texts() == ["A"]
    batch.run()
    assert batch.texts() == ["A", "A LONGER ONE"]


def test_lines_may_be_added_but_not_changed(batch):
    batch.write(*prompts("a", "b"))
    batch.run()
    before = batch.target.read_bytes()
    for changed in ("ax", "ba", "a", "xab"):
        batch.write(*prompts(*changed))
        assert "is not the output of this input" in batch.run(status=1)
    batch.write(*prompts(*"abc"))
    for other_run in (["--model", "other"], ["--max-tokens", "1"]):
        batch.run(*other_run, status=1)
    assert batch.target.read_bytes() == before
    batch.run()
    assert batch.texts() == [*"ABC"]


def test_an_output_that_an_editor_has_saved_can_be_continued(batch):
    batch.write(*prompts("a", "b"))
    batch.run()
    batch.target.write_bytes(batch.target.read_bytes().replace(b"\n", b"\r\n\r\n"))
    batch.write(*prompts("a", "b", "c"))
    batch.run()
    assert (batch.texts(), len(batch.model.prompts)) == ([*"ABC"], 3)


@pytest.mark.parametrize("data", [b"notes", b"notes\n", b"\n", b'{"line": 1}', b"\0" * 99])
def test_another_file_is_never_changed(batch, data):
    batch.write(*prompts("a"))
    batch.target.write_bytes(data)
    batch.run(status=1)
    assert batch.target.read_bytes() == data


def test_files_that_cannot_be_used(batch):
    assert "No such file" in batch.run(status=1)
    assert not batch.target.exists()
    batch.write(*prompts("a"))
    with batch.target.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in batch.run(status=1)
    batch.target = batch.source
    batch.run(status=1)
    assert batch.records() == prompts("a")
    batch.target = batch.source.parent
    assert "regular file" in batch.run(status=1)


def test_memory_does_not_grow_with_the_file(batch, monkeypatch):
    monkeypatch.setattr(batch_queue, "MAX_UNWRITTEN", 16)

    def peak(count):
        batch.target.unlink(missing_ok=True)
        batch.write(*({"prompt": [1], "max_tokens": 1, "id": "x" * 20_000} for _ in range(count)))
        tracemalloc.start()
        try:
            batch.run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) < peak(50) + 2**21


def test_fuzz_input_lines(batch):
    """Each line that is not blank gets one record, and a second run finds them all."""
    samples = [
        {"id": 1, **prompt, **options}
        for prompt in ({"prompt": "hi"}, {"prompt": [1]}, {"messages": CONVERSATION})
        for options in [*OPTIONS, {"logprobs": 1, "prompt_logprobs_from": 0}]
    ]
    lines = []
    for draws in rounds(400):
        line = json.dumps(odd_request(draws, samples) | {"max_tokens": 4}).encode()
        lines.append(odd_bytes(draws, line) if draws.random() < 0.3 else line)
    data = b"\n".join(lines)
    batch.source.write_bytes(data)
    batch.run("--max-tokens", "4", status=3)
    texts = [line.decode(errors="replace").strip() for line in data.splitlines()]
    records = batch.records()
    assert [r["line"] for r in records] == [number for number, t in enumerate(texts, 1) if t]
    failed = sum("error" in record for record in records)
    assert len(records) / 10 < failed < len(records) * 0.9
    assert f"{failed} failed" in batch.run("--max-tokens", "4", status=3)
    assert batch.records() == records


def test_fuzz_resumed_output(batch):
    """A damaged output is refused and left alone, or else completed with no whole record lost."""
    batch.write(*prompts("a", "é", "c"))
    batch.run()
    whole, statuses = batch.target.read_bytes(), set()
    for draws in rounds(150):
        batch.target.write_bytes(data := odd_bytes(draws, whole))
        result = batch.invoke()
        statuses.add(result.exit_code)
        if result.exit_code:
            assert "is not the output of this input" in result.stderr, (result.exception, data)
            assert batch.target.read_bytes() == data
        else:
            completed = batch.target.read_bytes()
            assert completed.startswith(data[: data.rfind(b"\n") + 1])
            records = map(json.loads, filter(bytes.strip, completed.split(b"\n")))
            assert [record["line"] for record in records] == [1, 2, 3]
    assert statuses == {0, 1}


def test_a_stored_output_can_be_continued(batch):
    """The output is a stored format, so these bytes must never be brought up to date."""
    stored = (
        b'{"line": 1, "digest": "98756091904164d2", "text": "A", "finish_reason": "stop", "matc'
        b'hed": 257, "usage": {"prompt_tokens": 1, "cached_tokens": 0, "output_tokens": 2}, "se'
        b'ed": 1}\n'
        b'{"line": 3, "digest": "77d14eb69e726433", "error": "a line needs prompt or messages, '
        b'and only one of them"}\n'
    )
    batch.source.write_text('{"prompt": "a", "seed": 1}\n\n{}\n{"prompt": "b"}\n')
    batch.target.write_bytes(stored)
    assert "2 answered, 1 failed" in batch.run("--max-tokens", "5", "--dtype", "float32", status=3)
    assert batch.target.read_bytes().startswith(stored)
    assert batch.model.prompts == ["b"]


@pytest.mark.parametrize("damage", [b"[" * 5000, b'"\xed\xa0\x80"'])
def test_a_damaged_record_is_named(batch, damage):
    batch.write(*prompts("a"))
    batch.run()
    batch.target.write_bytes(batch.target.read_bytes().replace(b'"A"', damage))
    assert "line 1 is damaged" in batch.run(status=1)
