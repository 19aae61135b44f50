"""A request and its reply, which pass between the frontends, the engine and the backends."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass

from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from gemini_bridge.core.context import Attempt, Tier
from gemini_bridge.core.member import ADMIN, Member
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.usage import Usage


class CostBounds(Struct, frozen=True, omit_defaults=True, gc=False):
    """Totals over all of a request's prompts. Only a batch has more than one prompt."""

    # An upper bound for text, signatures and images.
    prompt_tokens: int = 0
    has_media: bool = False
    # Prompts with input of unknown size: other media, a cache or a stored history.
    unbounded_prompts: int = 0
    # Prompts with a hosted tool whose results are billed as input.
    tool_prompts: int = 0
    # The base64 size of inline media other than images.
    inline_media_bytes: int = 0
    search_prompts: int = 0
    # The candidates requested, those with no `maxOutputTokens`, and the sum of the others' limits.
    candidates: int = 0
    unlimited_candidates: int = 0
    output_tokens: int = 0
    # Explicit cache storage that the request buys.
    cache_token_hours: float = 0.0

    def __add__(self, other: "CostBounds") -> "CostBounds":
        totals = CostBounds(*map(operator.add, astuple(self), astuple(other)))
        return replace(totals, has_media=bool(totals.has_media))


# The context size of Google's models, which bounds an input of unknown size.
MAX_PROMPT_TOKENS = 2**20
# The queries reserved for one of `search_prompts`. Google sets no limit on them.
MAX_SEARCHES_PER_PROMPT = 20


GEMINI_FORMAT = "gemini"

Frames = Generator[bytes, None, None]


class RequestMetadata(Struct, frozen=True):
    """The facts that the engine needs about a body: its size, and the resources that it names."""

    tokens: int = 0
    bounds: CostBounds = CostBounds()
    # Each use of a cache, or of a URI that is not an image. The request does not give their sizes.
    unmeasured_references: tuple[str, ...] = ()
    file_uris: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    has_foreign_signatures: bool = False
    has_generation_config: bool = False
    # The service tier that the request asks for.
    service_tier: Tier = ""
    # The texts of a batch of embeddings, which Google counts as a request each.
    requests: int = 1
    # What it counts as against a member's daily requests: for a batch job, each of its prompts.
    prompts: int = 1
    # File Search stores.
    stores: tuple[str, ...] = ()
    interactions: tuple[str, ...] = ()
    environments: tuple[str, ...] = ()
    # The kinds of thing that it names which a whole project shares: "agent", "credential".
    ownerless: tuple[str, ...] = ()
    # Wherever the body itself repeats a model.
    models: tuple[str, ...] = ()

    @property
    def names_resources(self) -> bool:
        return bool(
            self.file_uris or self.caches or self.stores or self.interactions or self.environments
        )


# A request's metadata until the engine has read its body. It is told apart by identity.
UNREAD = RequestMetadata()


class AttemptDeferred(Exception):
    """The attempt was not sent, and may be made again after `wait(timeout_seconds)` returns."""

    def __init__(self, wait: Callable[[float], None]) -> None:
        self.wait = wait


class FrontendOptions(Struct, frozen=True):
    """The options of a translated request that Gemini's format cannot express."""

    # The answer, or these tools' arguments, must fit their schemas exactly.
    strict_output: bool = False
    strict_tools: frozenset[str] = frozenset()
    # It named no effort. To Claude that is a setting of its own, apart from thinking.
    has_default_effort: bool = False
    # A vendor's own parameters, which only a backend of the client's `format` accepts.
    format: str = ""
    extra_fields: Mapping[str, Raw] = {}


class Request(Struct, frozen=True):
    """An immutable request. What becomes of it is in its `RequestContext`."""

    operation: Operation
    model: str = ""
    body: bytes = b""
    version: str = "v1beta"
    member: Member = ADMIN
    # The format of `body`. For any other than Gemini's, `translate` returns the request in
    # Gemini's format, and is called only for a backend that cannot take it as it is.
    format: str = GEMINI_FORMAT
    translate: "Callable[[Request], Request] | None" = None
    # For such a request, the `PassthroughRequest` that a backend of its format sends.
    passthrough: object = None
    # The engine reads it from the body. A RESOURCE request with a body must provide it.
    metadata: RequestMetadata = UNREAD
    # Set if a frontend translated the body from another format.
    frontend_options: FrontendOptions | None = None
    # Only this backend may answer, because it holds a file or cache that the request names.
    pinned_backend: str | None = None
    # It goes ahead of the equivalent targets before it, because it has cached the prompt's prefix.
    preferred_backend: str | None = None
    # A Gemini backend calls it with the adapted body, and sends the result.
    apply_cache: Callable[[bytes], bytes] | None = None

    # For RESOURCE requests. `path` starts with "/", holds its query and is sent as it stands.
    method: str = "POST"
    # The backend's name for the model of a cache or a batch. If set, `metadata` is reserved.
    billed_model: str = ""
    path: str = ""
    headers: Mapping[str, str] | None = None
    # A body too large to hold. It can be sent only once; `headers` must give its length.
    upload: Iterable[bytes] | None = None
    # Repeating it could leave two of something. For INTERACT, that is a job.
    creates: bool = False
    # The reply comes as `frames`: raw bytes for RESOURCE, and events for INTERACT.
    streamed: bool = False


@dataclass(slots=True)
class Reply:
    """A successful answer: a `body`, or for a stream its `frames`.

    Each item of `frames` is one or more whole SSE frames. It raises `ApiError` if the stream
    fails, and whoever holds the reply must exhaust or close it.
    """

    body: bytes = b""
    frames: Frames | None = None
    headers: Mapping[str, str] | None = None
    # The attempt that produced it. The dispatcher sets it.
    attempt: Attempt | None = None
    # It differs from Gemini's only if the request was relayed in that format.
    format: str = GEMINI_FORMAT

    def set_usage(self, usage: Usage, model: str = "") -> Usage:
        """Bill `usage` to the reply's attempt, where the upstream reports none. Returns it."""
        assert self.attempt is not None
        self.attempt.reported, self.attempt.model = usage, model or self.attempt.model
        return usage

    def add_done_callback(self, done: Callable[[BaseException | None], None]) -> "Reply":
        """Call `done` with the failure or `None`: now for a body, and for a stream when it ends."""
        if self.frames is None:
            done(None)
        else:
            self.frames = _notify_at_end(self.frames, done)
            next(self.frames)  # A generator that was never started skips its clean-up.
        return self


def transform_reply(
    reply: Reply,
    transform_body: Callable[[bytes], bytes],
    transform_block: Callable[[bytes], bytes],
) -> Reply:
    """Return a reply with `transform_body` or, for a stream, `transform_block` applied."""

    def transform_frames(frames: Frames) -> Frames:
        with contextlib.closing(frames):
            yield from map(transform_block, frames)

    if reply.frames is None:
        return Reply(transform_body(reply.body))
    return Reply(frames=transform_frames(reply.frames))


def _notify_at_end(frames: Frames, done: Callable[[BaseException | None], None]) -> Frames:
    try:
        yield b""
        yield from frames
    except BaseException as failure:
        frames.close()
        done(failure)
        raise
    done(None)
