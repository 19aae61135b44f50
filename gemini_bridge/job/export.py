"""Writes an output that is not the results file: a table, plain records or an OpenAI batch."""

import csv
import io
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import Raw

from gemini_bridge.core.context import Attempt, generate_id
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.formatting import escape_formula
from gemini_bridge.formats import json
from gemini_bridge.formats.chat.frontend.completion import Completion
from gemini_bridge.formats.chat.frontend.errors import build_error_body
from gemini_bridge.formats.gemini import finish_reasons
from gemini_bridge.formats.gemini.replies import ReplyReader
from gemini_bridge.formats.texts import decode_text
from gemini_bridge.job.errors import JobError
from gemini_bridge.job.json_lines import read_openai_body
from gemini_bridge.job.prompts import Prompts
from gemini_bridge.job.results import Result, Results, replace_file
from gemini_bridge.job.rows import FormattedValue, Values, format_value
from gemini_bridge.job.tables import Cells, CsvInput
from gemini_bridge.job.templates import normalize_name

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_MAX_XLSX_ROWS = 2**20
_MAX_XLSX_CELL_CHARACTERS = 32_767
_PENDING_MESSAGE = "Not sent yet. Run the same command to resume."
_is_number = re.compile(r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?%?", re.ASCII).fullmatch


class Export:
    """The output at `path`: each row of the input, followed by its answer and its error."""

    def __init__(self, path: Path, prompts: Prompts) -> None:
        # The rows whose response was complete by its finish reason, but is not usable.
        self.unusable_count = 0
        self._path = path.resolve()
        self._suffix = path.suffix.lower()
        self._prompts = prompts
        self._source = prompts.source
        self._schema_fields = list((prompts.options.schema or {}).get("properties", ()))
        if self._suffix == ".xlsx" and len(prompts.rows) >= _MAX_XLSX_ROWS:
            raise JobError(f"A worksheet has at most {_MAX_XLSX_ROWS:,} rows. Write a .csv file.")

    def write_file(self, results: Results) -> None:
        """Atomically replace the output with the current `results`."""
        replace_file(
            self._path, lambda draft: draft.open("wb"), lambda file: self._write_rows(file, results)
        ).close()

    def _write_rows(self, file: IO[bytes], results: Results) -> None:
        if self._suffix == ".xlsx":
            from gemini_bridge.job.workbooks import write_workbook

            write_workbook(file, itertools.chain([self._get_header()], self._iter_rows(results)))
        elif self._suffix in TABLE_SUFFIXES:
            self._write_csv(file, self._iter_rows(results))
        elif self._source.is_openai_batch:
            prompts = self._prompts.rows
            for prompt, result in zip(prompts, results.iter_results(prompts), strict=True):
                if result:
                    line = _build_openai_result(self._prompts.read_values(prompt), result)
                    file.write(json.encode(line) + b"\n")
        else:
            names = _make_names_unique([], self._get_header())
            for row in self._iter_rows(results):
                record = dict(zip(names, map(_to_json_value, row), strict=True))
                file.write(json.encode(record) + b"\n")

    def _get_header(self) -> list[str]:
        names = ["key"] * self._source.has_keys + list(self._source.columns.values())
        return names + _make_names_unique(names, [*(self._schema_fields or ["answer"]), "error"])

    def _iter_rows(self, results: Results) -> Iterator[Cells]:
        prompts = self._prompts.rows
        for prompt, result in zip(prompts, results.iter_results(prompts), strict=True):
            values = self._prompts.read_values(prompt)
            cells = [prompt.key] * self._source.has_keys + [*map(values.get, self._source.columns)]
            text, error = _read_answer(result) if result else ("", "")
            answers, schema_error = self._split_answer(text)
            cells += answers
            error = error or schema_error or self._find_truncation_error(cells)
            self.unusable_count += bool(error and result and result.outcome == "answered")
            yield [*cells, (error or None) if result else prompt.skip_reason or _PENDING_MESSAGE]

    def _split_answer(self, text: str) -> tuple[list[Any], str]:
        """Return the answer's cells, and an error message if `text` does not match the schema."""
        names = self._schema_fields
        if not names:
            return [text or None], ""
        try:
            fields = json.decode_reply(text.encode(), json.OBJECT)
        except ApiError:
            fields = {}
        required = (self._prompts.options.schema or {}).get("required", ())
        is_valid = (fields.keys() & names or text.strip() == "{}") and fields.keys() >= {*required}
        error = "" if is_valid or not text else f"The answer does not match --schema: {text}"
        return [fields.get(name) for name in names], error

    def _find_truncation_error(self, cells: Cells) -> str:
        limit = _MAX_XLSX_CELL_CHARACTERS
        if self._suffix == ".xlsx" and any(len(format_value(cell)) > limit for cell in cells):
            return f"A cell was truncated to Excel's {limit:,} characters. Write a .csv file."
        return ""

    def _write_csv(self, file: IO[bytes], rows: Iterable[Cells]) -> None:
        """Write `rows` with the input's delimiter and BOM, so that the same program opens both."""
        source = self._source if isinstance(self._source, CsvInput) else None
        delimiter = ";" if source and source.delimiter == ";" else ","
        encoding = "utf-8-sig" if self._source.is_from_excel else "utf-8"
        text = io.TextIOWrapper(file, encoding, newline="")
        writer = csv.writer(text, delimiter="\t" if self._suffix == ".tsv" else delimiter)
        # The cells of a CSV input are copied exactly. They mean in the output what they did there.
        copied_count = len(source.columns) if source else 0
        for row in itertools.chain([self._get_header()], rows):
            writer.writerow([*row[:copied_count], *map(_format_csv_cell, row[copied_count:])])
        text.detach()


def _read_answer(result: Result) -> tuple[str, str]:
    """Return the text of `result`, and an error message unless that is a complete answer."""
    if result.response is None:
        return "", str(_parse_error(result))
    reader = ReplyReader(Attempt())
    candidates = reader.read_payload(json.encode(result.response))
    if reader.block_reason:
        return "", finish_reasons.format_blocked_prompt_message(reader.block_reason)
    parts = candidates[0].parts if candidates else ()
    text = "".join(decode_text(part.text) for part in parts if not part.thought)
    reason = reader.finish_reasons.get(0) or finish_reasons.STOP
    if finish_reasons.classify_finish_reason(reason) != "finished":
        return text, f"The model did not finish its answer ({reason})."
    return text, "" if text.strip() else "The response has no text."


def _parse_error(result: Result) -> ApiError:
    error = result.error or {}
    return ApiError(error.get("code", 500), error.get("message", ""), status=error.get("status"))


def _build_openai_result(values: Values, result: Result) -> dict[int | str, Any]:
    """Return a line of OpenAI's batch output for the input line with `values`."""
    fields, id_ = dict(values), generate_id()
    completion = Completion(*read_openai_body(fields.pop("body")), id_, time.time())
    body: Any
    try:
        if result.response is None:
            raise _parse_error(result)
        status_code, body = 200, Raw(completion.translate_unary(json.encode(result.response)))
    except ApiError as error:
        status_code, body = error.code, build_error_body(error)
    response = {"status_code": status_code, "request_id": id_, "body": body}
    return {"id": f"batch_req_{id_}", **fields, "response": response, "error": None}


def _make_names_unique(existing_names: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return `names`, with a suffix such as `_2` on each that is already used."""
    used, unique_names = set(map(normalize_name, existing_names)), []
    for name in names:
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        unique_names.append(next(each for each in candidates if normalize_name(each) not in used))
        used.add(normalize_name(unique_names[-1]))
    return unique_names


def _format_csv_cell(value: Any) -> str:
    text = format_value(value)
    return text if isinstance(value, FormattedValue) or _is_number(text) else escape_formula(text)


def _to_json_value(value: Any) -> Any:
    if not isinstance(value, FormattedValue):
        return value
    return value.value if isinstance(value.value, int | float) else format_value(value)
