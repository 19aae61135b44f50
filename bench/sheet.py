"""`python -m bench.sheet [ROWS]`: a workbook of 50,000 rows, killed twice."""

import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from tests.support.gemini import FakeGemini
from tests.support.jobs import run_sheet_with_two_kills


def main(row_count=50_000):
    with FakeGemini() as google, tempfile.TemporaryDirectory() as directory:
        google.received = deque(maxlen=1)
        started = time.monotonic()
        peak_bytes = run_sheet_with_two_kills(Path(directory), google, row_count, 1500)
    print(f"{row_count} rows, complete and in order, in {time.monotonic() - started:.0f} s.")
    print(f"{len(google.billed) - row_count} prompts were resent.")
    print(f"The job's peak memory was {peak_bytes / 2**20:.0f} MB.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
