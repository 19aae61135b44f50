"""Run `gemini-bridge run` as a subprocess, and check its results."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import openpyxl
import psutil

from tests.support.bridge import MODEL, wait_until
from tests.support.gemini import list_turns


def echo_prompt(request):
    """Return a reply that quotes the request's prompt. For use as `FakeGemini.model`."""
    return "Re: " + list_turns(request.json)[-1][1][0]["text"][:40]


def block_prompt(upstream, prompt):
    """Make `upstream` echo prompts, and `prompt` only after the returned event is set."""
    release = threading.Event()

    def echo_after_release(request):
        if (reply := echo_prompt(request)) == f"Re: {prompt}":
            release.wait(60)
        return reply

    upstream.model = echo_after_release
    return release


def read_results(path):
    """Return each key's reply text or error code, and assert that keys are unique."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    results = {
        line["key"]: line["error"]["code"]
        if "error" in line
        else line["response"]["candidates"][0]["content"]["parts"][0]["text"]
        for line in lines
    }
    assert len(results) == len(lines)
    return results


def start_job(directory, url, key, *options, files=("in.jsonl", "out.jsonl")):
    command = [sys.executable, "-m", "gemini_bridge", "run", *files]
    return subprocess.Popen(
        [*command, "--model", MODEL, *options],
        cwd=directory,
        env={"HOME": str(directory), "GEMINI_API_KEY": key, "GOOGLE_GEMINI_BASE_URL": url},
        stderr=subprocess.PIPE,
        text=True,
    )


def run_with_two_kills(directory, bridge, upstream, size, timeout=60):
    """Run `size` prompts with a batch key. Return the latencies of interactive requests."""
    # No run can finish before it is killed.
    release = block_prompt(upstream, f"Prompt {size - 1}")
    job_key, interactive_key = (
        bridge.run_command("keys", "add", *member).stdout.strip()
        for member in (("nightly-job", "--batch"), ("laptop",))
    )
    wait_until(lambda: bridge.generate(key=interactive_key).ok)
    lines = [json.dumps({"key": n, "prompt": f"Prompt {n}"}) + "\n" for n in range(size)]
    (directory / "in.jsonl").write_text("".join(lines))
    (output := directory / "out.jsonl").touch()
    latencies, deadline = [], time.monotonic() + timeout
    for kill_at in (size // 4, size // 2, size + 1):
        if kill_at > size:
            release.set()
        with start_job(directory, bridge.url, job_key) as job:
            try:
                while job.poll() is None and output.read_bytes().count(b"\n") < kill_at:
                    assert time.monotonic() < deadline
                    reply = bridge.generate(key=interactive_key)
                    assert reply.ok, reply.text
                    latencies.append(reply.elapsed.total_seconds())
                    time.sleep(timeout / 1000)
            finally:
                job.kill()
            assert job.wait() == (0 if kill_at > size else -9), job.stderr.read()
    assert read_results(output) == {n: f"Re: Prompt {n}" for n in range(size)}
    return latencies


def run_sheet_with_two_kills(directory, upstream, row_count, timeout_seconds=60):
    """Run and check a workbook of `row_count` rows. Return the job's peak memory in bytes."""
    # No run can finish before it is killed.
    release = block_prompt(upstream, f"Prompt {row_count - 1}")
    workbook = openpyxl.Workbook(write_only=True)
    worksheet = workbook.create_sheet()
    worksheet.append(["id", "text", "notes"])
    for n in range(row_count):
        worksheet.append([n, f"Prompt {n}", f"Note {n}. " * 20])
    workbook.save(directory / "in.xlsx")
    (results := directory / "out.xlsx.results.jsonl").touch()
    peak_bytes, result_count, deadline = 0, 0, time.monotonic() + timeout_seconds
    options, files = ("--prompt", "{text}"), ("in.xlsx", "out.xlsx")
    with results.open("rb") as appended:
        for kill_at in (row_count // 4, row_count // 2, row_count * 2):
            if kill_at > row_count:
                release.set()
            with start_job(directory, upstream.url, upstream.key, *options, files=files) as job:
                try:
                    while job.poll() is None and result_count < kill_at:
                        assert time.monotonic() < deadline
                        with contextlib.suppress(psutil.NoSuchProcess):
                            peak_bytes = max(peak_bytes, psutil.Process(job.pid).memory_info().rss)
                        result_count += appended.read().count(b"\n")
                        time.sleep(0.01)
                finally:
                    job.kill()
                assert job.wait() == (0 if kill_at > row_count else -9), job.stderr.read()
    rows = list(openpyxl.load_workbook(directory / "out.xlsx").active.values)[1:]
    assert rows == [
        (n, f"Prompt {n}", f"Note {n}. " * 20, f"Re: Prompt {n}", None) for n in range(row_count)
    ]
    return peak_bytes
