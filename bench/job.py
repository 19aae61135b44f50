"""`python -m bench.job`: 5,000 batch prompts, killed twice, alongside interactive requests."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.bridge import ADMIN_KEY, Bridge
from tests.support.gemini import KEY
from tests.support.jobs import run_with_two_kills
from tests.support.quota import QuotaGemini

PROMPTS, RPM, LATENCY = 5000, 2000, 0.2


def main():
    with (
        QuotaGemini(rpm=RPM, latency=LATENCY) as google,
        tempfile.TemporaryDirectory() as directory,
    ):
        settings = {
            "GEMINI_API_KEY": KEY,
            "BRIDGE_API_KEY": ADMIN_KEY,
            "BRIDGE_GEMINI_URL": google.url,
            "BRIDGE_STATE_DIR": directory,
            "BRIDGE_CONFIG": os.devnull,
            "BRIDGE_RPM": RPM,
            "WEB_CONCURRENCY": 2,
        }
        bridge, started = Bridge(Path(directory), settings), time.monotonic()
        try:
            latencies = run_with_two_kills(Path(directory), bridge, google, PROMPTS, timeout=500)
        finally:
            bridge.kill()
    resent_count = sum(b"Prompt" in request.body for request in google.received) - PROMPTS
    print(f"{PROMPTS} answers, each written once, in {time.monotonic() - started:.0f} s.")
    print(f"{resent_count} prompts were resent, and {len(google.rejection_times)} got a 429.")
    median, maximum = statistics.median(latencies), max(latencies)
    print(f"{len(latencies)} interactive requests: median {median:.2f} s, max {maximum:.2f} s.")


if __name__ == "__main__":
    main()
