"""A job's results file, which is its only state: a prompt is done when its result is written."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
from msgspec import Struct

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.replies import ReplyReader
from gemini_bridge.job.errors import JobError, is_permanent_error
from gemini_bridge.job.prompts import Prompt, Prompts, is_line_number
from gemini_bridge.job.rows import Key

# "unfinished" is a response that a filter blocked or the model did not complete.
Outcome = Literal["answered", "unfinished", "failed"]

_LINE_PREFIX = b'{"key":'
_MAX_SHOWN = 5


class Result(Struct, omit_defaults=True):
    """One line of the output: Google's result line, and the fingerprint of its prompt."""

    key: Key
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    fingerprint: str = ""

    @property
    def outcome(self) -> Outcome:
        if self.response is None:
            return "failed"
        ReplyReader(attempt := Attempt()).read_payload(json.encode(self.response))
        return "unfinished" if attempt.abnormal_finish else "answered"


class _KeyField(Struct):
    key: Key


_RESULT = msgspec.json.Decoder(Result)
_KEY_FIELD = msgspec.json.Decoder(_KeyField)


class _ExistingResult(Struct, frozen=True, gc=False):
    """The metadata of an output line from an earlier run."""

    number: int
    key: Key
    fingerprint: str
    outcome: Outcome
    is_settled: bool


class Results:
    """The results file, locked against other runs until it is closed."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise JobError(f"{path} is not a regular file, so the job could not resume from it.")
        self.counts: Counter[Outcome] = Counter()
        self._path = path.resolve()
        self._file = _open_locked(self._path)
        # Set if each result also has its input line's own fields.
        self._field_source: Prompts | None = None
        try:
            self._existing = list(self._read_results())
        except BaseException:
            self.close()
            raise

    def get_finished_prompts(self) -> set[tuple[str, str]]:
        """Return the key and fingerprint of each prompt that certainly needs no request."""
        return {(str(each.key), each.fingerprint) for each in self._existing if each.is_settled}

    def find_pending_prompts(self, prompts: Prompts) -> list[Prompt]:
        """Return the prompts that have no result, without changing the file."""
        _match_results(self._existing, pending := dict(prompts.by_key))
        return list(pending.values())

    def reconcile_prompts(self, prompts: Prompts, *, drop_stale: bool = False) -> list[Prompt]:
        """Update the file to match `prompts`, and return the prompts that have no result."""
        existing, self._existing = self._existing, []
        if prompts.source.has_keys and prompts.source.columns:
            self._field_source = prompts
        pending = dict(prompts.by_key)
        keys = _match_results(existing, pending)
        self.counts.update(each.outcome for each in existing if each.number in keys)
        stale = []
        for each in existing:
            if each.number in keys or each.outcome == "failed":
                continue
            if str(each.key) in prompts.by_key or is_line_number(str(each.key)):
                stale.append(str(each.key))
            else:
                keys[each.number] = each.key  # Removed from the input, but harmless to keep.
        if stale and not drop_stale:
            shown = ", ".join(stale[:_MAX_SHOWN]) + (", ..." if stale[_MAX_SHOWN:] else "")
            raise JobError(
                f"{self._path.name} holds answers from another model, or to prompts that have "
                f"changed or gone ({len(stale):,}: {shown}). Nothing was sent. Name another output "
                "to keep them, or pass --drop-stale to delete them and resend the prompts."
            )
        self._repair_file(existing, keys)
        return list(pending.values())

    def add_result(self, result: Result) -> None:
        self._file.write(self._add_own_fields(json.encode(result), result.key) + b"\n")
        self._file.flush()
        self.counts[result.outcome] += 1

    def iter_results(self, prompts: Iterable[Prompt]) -> Iterator[Result | None]:
        """Yield the result of each of `prompts`, or `None` for one that has none."""
        locations = self._locate_lines()
        for prompt in prompts:
            location = None if prompt.skip_reason else locations.get(str(prompt.key))
            yield location and json.decode_reply(self._read_line(*location), _RESULT)

    def sort_file(self, prompts: Prompts) -> None:
        """Put the results in input order, with their lines' current fields, if there is space."""
        locations = self._locate_lines()
        positions = {key: index for index, key in enumerate(prompts.by_key)}
        keys = sorted(locations, key=lambda key: positions.get(key, len(positions)))
        if keys != list(locations) or self._field_source:
            self._try_replace_file(
                self._add_own_fields(self._read_line(*locations[key]), key) for key in keys
            )

    def sync_file(self) -> None:
        """Make the results survive a power failure. They already survive a process kill."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _iter_lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(self._file, 1)

    def _locate_lines(self) -> dict[str, tuple[int, int]]:
        """Return the offset and size of each key's line."""
        locations, offset = {}, 0
        for _, line in self._iter_lines():
            if text := _trim_line(line):
                locations[str(json.decode_reply(text, _KEY_FIELD).key)] = (offset, len(line))
            offset += len(line)
        return locations

    def _read_line(self, offset: int, size: int) -> bytes:
        return _trim_line(os.pread(self._file.fileno(), size, offset))

    def _add_own_fields(self, line: bytes, key: Key) -> bytes:
        prompts = self._field_source
        if not (prompts and (prompt := prompts.by_key.get(str(key)))):
            return line
        fields = json.decode_reply(line, json.FIELDS)
        result = {name: fields[name] for name in Result.__struct_fields__ if name in fields}
        return json.encode({"key": key, **prompts.read_values(prompt), **result})

    def _read_results(self) -> Iterator[_ExistingResult]:
        for number, line in self._iter_lines():
            if not (text := _trim_line(line)):
                continue
            try:
                result = json.decode_reply(text, _RESULT)
                outcome = result.outcome
            except ApiError:
                if not line.endswith(b"\n") and _LINE_PREFIX.startswith(text[: len(_LINE_PREFIX)]):
                    return  # A run was killed while it wrote this.
                raise self._build_invalid_line_error(number) from None
            if result.response is None and result.error is None:
                raise self._build_invalid_line_error(number)
            is_settled = outcome != "failed" or is_permanent_error(result.error or {})
            yield _ExistingResult(number, result.key, result.fingerprint, outcome, is_settled)

    def _build_invalid_line_error(self, number: int) -> JobError:
        return JobError(
            f"Line {number} of {self._path.name} is not a job's result, so the file is "
            "unchanged. Name another output, or delete that line."
        )

    def _repair_file(self, existing: list[_ExistingResult], keys: dict[int, Key]) -> None:
        """Reduce the lines in `existing` to those in `keys`, under those keys.

        Only a changed key requires disk space for a copy of the file.
        """
        last_number = max(keys, default=0)
        if any(keys.get(each.number, each.key) != each.key for each in existing):
            self._replace_file(self._iter_kept_lines(keys))
        elif any(each.number < last_number and each.number not in keys for each in existing):
            if not self._try_replace_file(self._iter_kept_lines(keys)):
                self._truncate_after(last_number)
                self._blank_other_lines(keys)
        else:
            self._truncate_after(last_number)

    def _truncate_after(self, last_number: int) -> None:
        """Remove all after line `last_number`, and terminate that line with a newline."""
        size, last_line = 0, b""
        for _, last_line in itertools.islice(self._iter_lines(), last_number):
            size += len(last_line)
        size -= len(last_line) - len(text := last_line.rstrip(b"\0"))
        if self._file.seek(0, os.SEEK_END) > size:
            self._file.truncate(size)
        if text and not text.endswith(b"\n"):
            self._file.write(b"\n")
            self._file.flush()

    def _blank_other_lines(self, kept_numbers: Container[int]) -> None:
        """Overwrite each line not in `kept_numbers` with spaces, which indent the next line."""
        offset = 0
        with self._path.open("r+b") as file:  # `_file` can only append.
            for number, line in self._iter_lines():
                if number not in kept_numbers:
                    file.seek(offset)
                    file.write(b" " * len(line))
                offset += len(line)

    def _iter_kept_lines(self, keys: dict[int, Key]) -> Iterator[bytes]:
        """Yield the lines in `keys`, under those keys."""
        for number, line in self._iter_lines():
            if number in keys:
                fields = json.decode_reply(_trim_line(line), json.FIELDS)
                yield json.encode({**fields, "key": keys[number]})

    def _try_replace_file(self, lines: Iterable[bytes]) -> bool:
        """Replace the file with `lines`, and return whether the disk had space for the copy."""
        try:
            self._replace_file(lines)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return False
        return True

    def _replace_file(self, lines: Iterable[bytes]) -> None:
        """Atomically replace the file with `lines`."""
        new_file = replace_file(
            self._path, _open_locked, lambda file: file.writelines(line + b"\n" for line in lines)
        )
        old_file, self._file = self._file, new_file
        old_file.close()


def replace_file(
    path: Path, open_draft: Callable[[Path], IO[bytes]], write: Callable[[IO[bytes]], None]
) -> IO[bytes]:
    """Atomically replace `path` with a draft that `write` fills. Return the file, still open."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open_draft(draft))
        on_failure.callback(draft.unlink, missing_ok=True)
        if path.exists():
            shutil.copymode(path, draft)
        write(file)
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)
        on_failure.pop_all()
    return file


def _trim_line(line: bytes) -> bytes:
    # A power failure can replace the last writes with null bytes.
    return json.strip_bom(line).strip(b" \t\r\n\0")


def _match_results(existing: list[_ExistingResult], pending: dict[str, Prompt]) -> dict[int, Key]:
    """Remove each result's prompt from `pending`. Return their keys by output line number."""
    keys: dict[int, Key] = {}
    existing = [each for each in existing if each.is_settled]
    for each in existing:
        # Google's own result lines have no fingerprint.
        if (prompt := pending.get(str(each.key))) and each.fingerprint in ("", prompt.fingerprint):
            keys[each.number] = pending.pop(str(each.key)).key
    # An edit above a line changes its number, so keyless lines also match by fingerprint.
    keys_by_fingerprint: defaultdict[str, deque[str]] = defaultdict(deque)
    if unmatched := [e for e in existing if e.number not in keys and is_line_number(str(e.key))]:
        for key, prompt in pending.items():
            keys_by_fingerprint[prompt.fingerprint].append(key)
    for each in unmatched:
        if matching_keys := keys_by_fingerprint.get(each.fingerprint):
            keys[each.number] = pending.pop(matching_keys.popleft()).key
    return keys


def _open_locked(path: Path) -> IO[bytes]:
    """Open `path` with an exclusive lock, which the OS releases when the process exits."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another run may have replaced the file between `open` and `flock`.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    except BlockingIOError:
        pass
    file.close()
    raise JobError(f"Another run is writing to {path.name}. Let it finish, or stop it first.")
