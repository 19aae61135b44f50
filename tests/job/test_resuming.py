import errno
import json
import os
import signal
import tempfile
import threading

import pytest

from tests.support.bridge import wait_until
from tests.support.gemini import KEY, build_error, build_response
from tests.support.jobs import run_with_two_kills, start_job
from tests.support.quota import QuotaGemini
from tests.support.upstream import FakeResponse


def build_keyed_lines(**prompts):
    return [{"key": key, "prompt": prompt} for key, prompt in prompts.items()]


def test_output_truncated_at_any_offset_is_completed(job, gemini):
    job.write("One", "Two")
    job.run("--concurrency", "1")
    full_output, expected = job.output.read_bytes(), job.results
    first = full_output.index(b"\n")
    for size, missing in ((0, 2), (3, 2), (first - 1, 2), (first, 1), (first + 9, 1), (-1, 0)):
        for zeros in (b"", b"\0" * 9):
            job.output.write_bytes(full_output[:size] + zeros)
            gemini.received.clear()
            assert job.run().exit_code == 0
            assert (job.results, len(gemini.received)) == (expected, missing)


def test_lines_with_no_key_keep_their_answers_when_they_move(job, gemini):
    job.write("One", "Same", "Same")
    job.run()
    job.output.chmod(0o600)
    job.write("New", "Same", "One", "Same", "Same")
    assert job.run().exit_code == 0
    assert [job.results[f"line-{n}"][4:] for n in range(1, 6)] == [
        *("New", "Same", "One", "Same", "Same")
    ]
    assert len(gemini.received) == 5 and job.output.stat().st_mode & 0o777 == 0o600


def test_changed_prompt_or_model_neither_reuses_nor_silently_discards_the_old_answer(job, gemini):
    job.write(*build_keyed_lines(a="One", b="Two", c="Three"))
    job.run()
    before = job.output.read_bytes()
    assert "another model" in job.run(model="gemini-other").stderr
    job.write(*build_keyed_lines(b="Changed", a="One"))
    rejected = job.run()
    assert rejected.exit_code == 1 and "(1: b)" in rejected.stderr
    assert job.output.read_bytes() == before
    assert job.run("--drop-stale").exit_code == 0
    assert job.results == {"a": "Re: One", "b": "Re: Changed", "c": "Re: Three"}
    assert len(gemini.received) == 4


def test_a_rejected_request_is_final_until_it_is_edited_and_other_failures_are_retried(job, gemini):
    job.write(*build_keyed_lines(fine="Fine", wrong="Wrong", unlucky="Unlucky"))
    gemini.script.extend(
        [gemini.build_default_response, build_error(400, "Bad."), *[build_error(500)] * 10]
    )
    done = job.run("--concurrency", "1")
    assert done.exit_code == 1 and "2 failed" in done.stderr
    assert job.results == {"fine": "Re: Fine", "wrong": 400, "unlucky": 500}
    assert job.run().exit_code == 1
    assert job.results == {"fine": "Re: Fine", "wrong": 400, "unlucky": "Re: Unlucky"}
    job.write(*build_keyed_lines(fine="Fine", wrong="Right", unlucky="Unlucky"))
    assert job.run().exit_code == 0 and job.results["wrong"] == "Re: Right"


def test_job_completes_a_partial_google_batch_output(job):
    job.write(*build_keyed_lines(a="One", b="Two"))
    lines = [{"response": build_response("Old"), "key": "a"}, {"key": "b", "error": {"code": 13}}]
    job.output.write_text("".join(json.dumps(line) + "\n" for line in lines))
    job.run()
    assert job.results == {"a": "Old", "b": "Re: Two"}


@pytest.mark.parametrize(
    "content", [b"My notes", b'{"key": "a", "prompt": "b"}', b'{"key":"a","resp\n{}\n']
)
def test_foreign_output_file_is_not_modified(job, gemini, content):
    job.write("One")
    job.output.write_bytes(content)
    assert "Line 1 of out.jsonl is not a job's result" in job.run().stderr
    assert job.output.read_bytes() == content and not gemini.received


def test_second_run_is_rejected_and_ctrl_c_keeps_the_in_flight_answer(job, gemini):
    release = threading.Event()
    gemini.script.append(
        lambda request: release.wait(30) and gemini.build_default_response(request)
    )
    job.write("One", "Two")
    job.output.write_bytes(b'{"ke')  # The lock must still be held after the file is repaired.
    with start_job(job.input.parent, gemini.url, KEY, "--concurrency", "1") as first:
        wait_until(lambda: gemini.received)
        assert "Another run is writing" in job.run().stderr
        first.send_signal(signal.SIGINT)
        assert any("Stopping" in line for line in first.stderr)
        release.set()
        assert "1 left" in first.stderr.read()
    assert (first.returncode, job.results) == (130, {"line-1": "Re: One"})


def test_second_signal_aborts_a_slow_request(job, gemini):
    gemini.script.append(FakeResponse(delay=60))
    job.write("One")
    with start_job(job.input.parent, gemini.url, KEY) as process:
        wait_until(lambda: gemini.received)
        process.terminate()
        assert any("Stopping" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert gemini.received[0].dropped.wait(8) and "1 left" in process.stderr.read()
    assert (process.returncode, job.results) == (130, {})


@pytest.mark.system
def test_batch_job_survives_two_kills_while_an_interactive_member_is_served(tmp_path, start_bridge):
    with QuotaGemini(latency=0.1) as google:
        bridge = start_bridge(BRIDGE_GEMINI_URL=google.url)
        assert run_with_two_kills(tmp_path, bridge, google, 400)
        sent_count = sum(b"Prompt" in request.body for request in google.received)
    assert 400 <= sent_count <= 400 + 2 * 64


def test_a_torn_output_is_truncated_in_place_and_finished_prompts_are_not_spooled(
    job, gemini, monkeypatch
):
    job.write(*build_keyed_lines(a="A" * 10_000, b="Two"))
    job.run("--concurrency", "1")
    expected, inode = job.results, job.output.stat().st_ino
    os.truncate(job.output, job.output.stat().st_size - 20)
    spool_path = job.output.with_name("spool")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: spool_path.open("w+b"))
    assert job.run().exit_code == 0
    assert (job.results, job.output.stat().st_ino) == (expected, inode)
    assert spool_path.read_bytes() == gemini.received[-1].body


def test_failed_lines_are_replaced_when_the_disk_has_no_space_for_a_copy(job, monkeypatch):
    job.write(*build_keyed_lines(a="One", b="Two", c="Three", d="Four"))
    failures = [{"key": key, "error": {"code": 500}} for key in "ac"]
    answers = [{"key": key, "response": build_response("Old")} for key in "bd"]
    lines = [failures[0], answers[0], failures[1], answers[1]]
    job.output.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"ke')
    inode = job.output.stat().st_ino

    def fail_on_other_files(descriptor):
        if os.fstat(descriptor).st_ino != inode:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_other_files)
    for _ in range(2):
        assert job.run().exit_code == 0
        keys = [json.loads(line)["key"] for line in job.output.read_text().splitlines()]
        assert sorted(keys) == list("abcd")
        assert job.results == {"a": "Re: One", "b": "Old", "c": "Re: Three", "d": "Old"}
    assert not list(job.output.parent.glob(".*.draft"))


def test_a_redirect_stops_the_job_and_writes_no_error(job, gemini):
    job.write("One", "Two")
    gemini.script.extend([FakeResponse(b"", 308, headers={"Location": "https://new.example"})] * 9)
    assert "redirect to https://new.example" in job.run("--concurrency", "1").stderr
    assert (job.results, len(gemini.received)) == ({}, 1)
