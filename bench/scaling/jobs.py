"""`gemini-bridge run` on a table, against the same rows as JSON Lines."""

import csv
import json
import tempfile
from functools import partial
from pathlib import Path

import openpyxl

from bench import replies
from bench.scaling.measurement import Row, build_local_operation, check_result
from bench.scaling.team import read_children_cpu
from tests.support.gemini import KEY
from tests.support.jobs import read_results, start_job

_COLUMNS = ("id", "prompt", "notes")


def _write_input(path, rows):
    if path.suffix == ".xlsx":
        worksheet = (workbook := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in (_COLUMNS, *rows):
            worksheet.append(row)
        workbook.save(path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows((_COLUMNS, *rows))
        else:
            file.writelines(json.dumps(dict(zip(_COLUMNS, r, strict=True))) + "\n" for r in rows)


def _read_answers(path):
    if path.suffix == ".xlsx":
        return [row[len(_COLUMNS)] for row in openpyxl.load_workbook(path).active.values][1:]
    if path.suffix == ".csv":
        return [row["answer"] for row in csv.DictReader(path.read_text().splitlines())]
    return list(read_results(path).values())


def _prepare_job(extension, testbed, row_count, is_enabled):
    extension = extension if is_enabled else "jsonl"
    input_path = testbed.directory / f"rows-{row_count}.{extension}"
    _write_input(input_path, [(n, f"Prompt {n}", f"Note {n}. " * 20) for n in range(row_count)])

    def run_job():
        directory = Path(tempfile.mkdtemp(dir=testbed.directory))
        files = (input_path, directory / f"answers.{extension}")
        with start_job(directory, testbed.upstream.url, KEY, files=files) as job:
            _, errors = job.communicate()
        check_result(job.returncode == 0, errors)
        answers = _read_answers(files[1])
        check_result(answers == ["".join(replies.build_text_chunks())] * row_count, answers[-1:])

    return build_local_operation(run_job, read_children_cpu, warm_up_count=0, min_rounds=1)


ROWS = [
    Row("`run`, against JSON Lines", name.upper(), "rows", (10, 300), partial(_prepare_job, name))
    for name in ("csv", "xlsx")
]
