"""The turns of a translated request, ready to be written as JSON.

Calls and results are structs, which take less memory than dicts in an agent's long history.
"""

from typing import Any

from msgspec import Raw, Struct

# Any other part. A value may be `Raw`, which is copied and never decoded.
NewPart = dict[str, Any]


class Call(Struct, gc=False):
    id: str
    name: str
    args: dict[str, Any] | Raw


class CallPart(Struct, gc=False, omit_defaults=True):
    functionCall: Call
    thoughtSignature: str | None = None


class Output(Struct, gc=False):
    # Always a string: in an object, Gemini interprets a `$ref` key as a reference to a part.
    output: str | Raw


class Failure(Struct, gc=False):
    error: str | Raw


class Result(Struct, gc=False):
    id: str
    name: str
    response: Output | Failure


class ResultPart(Struct, gc=False):
    functionResponse: Result


class Turn(Struct, gc=False):
    role: str
    # Each is a `NewPart`, a `CallPart` or a `ResultPart`.
    parts: list[Any]
