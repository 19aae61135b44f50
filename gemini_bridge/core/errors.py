"""Every failure is an `ApiError`, which has the shape of Google's error envelope."""

import math
import traceback
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

CANCELLED = 499
KEY_REJECTED = "UPSTREAM_KEY_REJECTED"
RejectionCause = Literal["key", "credit", "no_quota", "day", "rpm", "tpm", "cooling"]

STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    501: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_DETAIL_TYPE = "type.googleapis.com/google.rpc."


def build_detail(kind: str, **fields: Any) -> dict[str, Any]:
    """Return an entry for an error's `details`, of a `kind` such as `RetryInfo`."""
    return {"@type": _DETAIL_TYPE + kind, **fields}


class ConfigError(Exception):
    """A setting is invalid. The message names the setting and the fix."""


class ClientDisconnected(Exception):
    """The client has disconnected. It is not an `OSError`, which would look retryable."""


class Diagnosis(NamedTuple):
    """The facts about a failure that are safe to store. Each is "" if it is unknown."""

    # "bridge" or "backend:NAME".
    rejected_by: str = ""
    # A sentence from `message_templates`.
    cause: str = ""
    # A path in the request that `rejected_by` received.
    field: str = ""


NO_DIAGNOSIS = Diagnosis()


class ApiError(Exception):
    # One word for records and logs. It is always the bridge's own, never an upstream's.
    reason = ""
    # Set on the failure of an attempt that was sent.
    diagnosis: Diagnosis | None = None

    def __init__(
        self,
        code: int,
        message: str,
        *,
        status: str | None = None,
        details: list[dict[str, Any]] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        default_status = STATUS_NAMES.get(code, "INTERNAL" if code >= 500 else STATUS_NAMES[400])
        self.status = status or default_status
        self.reason = self.reason or default_status
        self.details = details or []
        self.retry_after = retry_after
        # Another gemini-bridge sent it, so it has been queued and retried already.
        self.from_bridge = False

    @classmethod
    def copy_from(cls, error: "ApiError") -> Self:
        """Return a copy of `error` as an instance of this class."""
        same = cls(error.code, error.message, status=error.status, details=error.details)
        same.retry_after, same.from_bridge = error.retry_after, error.from_bridge
        same.diagnosis = error.diagnosis
        return same

    def __str__(self) -> str:
        return f"{self.code} {self.status}: {self.message}"

    def get_details(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in self.details if entry.get("@type") == _DETAIL_TYPE + kind]

    def with_reason(self, reason: str) -> Self:
        """Add a machine-readable `reason`, so that programs need not match the message."""
        self.details.append(build_detail("ErrorInfo", reason=reason, domain="gemini-bridge"))
        self.reason = reason
        return self

    @property
    def reasons(self) -> set[str]:
        return {str(entry.get("reason")) for entry in self.get_details("ErrorInfo")}

    def to_envelope(self) -> dict[str, Any]:
        error: dict[str, Any] = {"code": self.code, "message": self.message, "status": self.status}
        details = self.details
        if self.retry_after is not None and not self.get_details("RetryInfo"):
            details = [
                *details,
                build_detail("RetryInfo", retryDelay=f"{math.ceil(self.retry_after)}s"),
            ]
        if details:
            error["details"] = details
        return {"error": error}


class BadParameter(ApiError):
    """A frontend rejects one parameter of a request."""

    reason = "BAD_PARAMETER"

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(400, f"`{parameter}` {problem}")
        self.parameter, self.problem = parameter, problem

    def add_parent(self, path: str) -> "BadParameter":
        """Return this error for the same parameter within the object at `path`."""
        return BadParameter(f"{path}.{self.parameter}", self.problem)


# A backend classifies its upstream's error as one of these subclasses, and the engine acts on the
# class alone. A plain `ApiError` is the request's own fault, and ends the request.


class Unsupported(ApiError):
    """This backend does not support this request. Another backend may."""

    reason = "UNSUPPORTED_BY_BACKEND"


class PromptTooLong(Unsupported):
    """The prompt exceeds the model's context. Agents compact their history on this error."""

    reason = "PROMPT_TOO_LONG"
    # The prompt's tokens and the model's most, where the upstream names them.
    tokens: int | None = None
    limit: int | None = None


class WrongEndpoint(Unsupported):
    """The backend's address redirects, or is not the API. A retry would get the same response."""

    reason = "WRONG_ENDPOINT"


class SignatureRejected(ApiError):
    """The history has a thought signature, or reasoning, from another backend."""

    reason = "SIGNATURE_REJECTED"


class RetryWithAdjustedRequest(ApiError):
    """The backend has adjusted its model profile after a rejection, so a retry will differ."""

    reason = "ASKED_AGAIN"


class CacheRejected(ApiError):
    """An attempt that named an automatic context cache was rejected, maybe for that reason."""

    reason = "CACHE_REJECTED"


class UpstreamFailed(ApiError):
    """The upstream had an internal error, which this one prompt may have caused."""

    reason = "UPSTREAM_FAILED"


class Overloaded(ApiError):
    """The upstream has no capacity for any request at present."""

    reason = "OVERLOADED"


class Unreachable(Overloaded):
    """The request never reached the upstream, so it consumed no quota."""

    reason = "UNREACHABLE"


class Interrupted(ApiError):
    """The request was sent, but no complete response arrived. The upstream may have billed it."""

    reason = "INTERRUPTED"


class UpstreamRejection(ApiError):
    """A rejection that applies to other requests too, and so changes the gate's state."""

    cause: RejectionCause
    # The limits that it names: "rpm", "tpm" or "rpd".
    limits: Mapping[str, int] = {}
    # The name that Google counts the model under.
    bucket = ""
    # The replacement for its message in the store. The engine sets it.
    safe_message = ""

    @property
    def delay(self) -> float | None:
        """The seconds to wait. One is added to a quota's delay, which Google rounds down."""
        if self.retry_after is None:
            return None
        return max(self.retry_after, 1.0) if self.cause == "cooling" else self.retry_after + 1


class KeyRejected(UpstreamRejection):
    reason = KEY_REJECTED
    cause = "key"


class NoCredit(UpstreamRejection):
    reason = "NO_CREDIT"
    cause = "credit"


class QuotaExceeded(UpstreamRejection):
    """Its `cause` is "cooling" if the upstream named no known limit."""

    reason = "UPSTREAM_QUOTA"
    cause: RejectionCause = "cooling"


def format_traceback(bug: BaseException) -> str:
    """Return the traceback of `bug` without its message, which could quote a prompt."""
    return f"{type(bug).__name__}\n{''.join(traceback.format_tb(bug.__traceback__))}"
