"""The backend for Gemini's own format, which relays bytes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from urllib.parse import quote

from gemini_bridge.backends.base import Backend
from gemini_bridge.backends.gemini_adapter import GeminiAdapter
from gemini_bridge.config.model import GOOGLE_URL
from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import (
    ApiError,
    ConfigError,
    KeyRejected,
    RetryWithAdjustedRequest,
    SignatureRejected,
    Unsupported,
    UpstreamRejection,
)
from gemini_bridge.core.member import KEY_PREFIX
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Frames, Reply, Request
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini import signatures
from gemini_bridge.formats.gemini.errors import classify_error
from gemini_bridge.formats.gemini.for_backends.request import UnsupportedFeature
from gemini_bridge.formats.gemini.replies import ReplyReader, check_other_reply
from gemini_bridge.formats.gemini.searches import extract_search_settings
from gemini_bridge.formats.interactions import reply as interaction_reply
from gemini_bridge.formats.interactions import request as interaction_request
from gemini_bridge.formats.interactions.errors import attach_upstream_code
from gemini_bridge.providers import Provider
from gemini_bridge.providers.http import Response

# What the JSON around an empty text comes to.
_EMPTY_PROMPT_TOKENS = 15


class GeminiBackend(Backend):
    reports_limits = True
    timeout_header = "X-Server-Timeout"
    accepts_options = False

    def __init__(self, provider: Provider) -> None:
        config = provider.config
        if config.options and not self.accepts_options:
            raise ConfigError(f"{config.origin}: a Gemini backend has no `options`. Remove them.")
        super().__init__(provider)
        self._adapter = GeminiAdapter()
        # Whether the upstream is another gemini-bridge, once that is known.
        self._is_bridge = False if config.base_url == GOOGLE_URL else None
        # A shell that is set up as a client has one of ours in GEMINI_API_KEY.
        self._has_bridge_key = config.base_url == GOOGLE_URL and config.api_key.startswith(
            KEY_PREFIX
        )

    def send(self, request: Request, attempt: Attempt) -> Reply:
        if request.operation is Operation.LIVE:
            from gemini_bridge.backends.gemini_live import open_session

            self._check_api_key()
            return open_session(self.provider, request, attempt)
        body, model = request.body, attempt.model
        # Other vendors' signatures are kept from Google, but a bridge that made them needs them.
        if request.metadata.has_foreign_signatures and not self._is_upstream_a_bridge(
            request, attempt
        ):
            body = signatures.replace_signatures(body, only_foreign=True)
        if request.operation.is_generative:
            return self._send_adapted(request, attempt, body)
        if request.operation == Operation.RESOURCE:
            response = self._send_request(request, attempt, request.method, request.path, body)
            if request.streamed:
                return Reply(frames=_iter_frames(response, _relay_chunks))
            return Reply(response.read(), headers=response.headers)

        path = _build_model_path(request, model)
        if request.operation == Operation.DESCRIBE:
            answer = self._send_request(request, attempt, "GET", path).read()
        else:
            if model != request.model:
                body = _replace_model(body, model)
            answer = self._send_request(
                request, attempt, "POST", f"{path}:{request.operation}", body
            ).read()
        # JSON made from protobuf leaves out a count of zero.
        no_prompt = (
            request.operation == Operation.COUNT and request.metadata.tokens < _EMPTY_PROMPT_TOKENS
        )
        check_other_reply(answer, attempt, may_be_empty=no_prompt)
        return Reply(answer)

    def list_models(self) -> list[str]:
        request = Request(Operation.RESOURCE, method="GET", path="/v1beta/models?pageSize=1000")
        models = json.decode_reply(self.send(request, Attempt()).body, json.OBJECT).get(
            "models", []
        )
        return [model["name"].removeprefix("models/") for model in models]

    def _is_upstream_a_bridge(self, request: Request, attempt: Attempt) -> bool:
        if self._is_bridge is None:
            try:
                self._send_request(
                    request, Attempt(client=attempt.client), "GET", "/v1beta/models?pageSize=1"
                ).read()
            except ApiError as error:
                return error.from_bridge
        return bool(self._is_bridge)

    def _check_api_key(self) -> None:
        if self._has_bridge_key:
            mistake = "holds a key to the bridge, so it was not sent to Google"
            raise KeyRejected(401, f"{self.config.api_key_env} {mistake}. Set it to Google's key.")

    def _send_request(
        self, request: Request, attempt: Attempt, method: str, path: str, body: bytes = b""
    ) -> Response:
        self._check_api_key()
        response = super()._send_request(request, attempt, method, path, body)
        if self._is_bridge is None:
            self._is_bridge = response.is_from_a_bridge
        return response

    def _send_adapted(self, request: Request, attempt: Attempt, body: bytes) -> Reply:
        model = attempt.model
        try:
            adapted = self._adapter.adapt_request(request, attempt, body)
        except UnsupportedFeature as error:
            raise error.add_backend_name(self.name, model) from None
        except RecursionError:
            raise ApiError(400, "A schema in the request is nested too deeply.") from None
        send = (
            self._send_interaction
            if request.operation == Operation.INTERACT
            else self._send_generation
        )
        try:
            return adapted.restore_reply(send(request, attempt, adapted.body))
        except (Unsupported, SignatureRejected, UpstreamRejection):
            raise
        except ApiError as error:
            adapter, message = self._adapter, error.message
            if error.code == 400 and adapter.learn_from_rejection(
                request, attempt, adapted, message
            ):
                error.from_bridge = False  # A bridge upstream has not tried the adjusted request.
                raise RetryWithAdjustedRequest.copy_from(error) from None
            raise

    def _send_generation(self, request: Request, attempt: Attempt, body: bytes) -> Reply:
        path = f"{_build_model_path(request, attempt.model)}:{request.operation}"
        sent_body = request.apply_cache(body) if request.apply_cache else body
        if request.operation == Operation.STREAM:
            response = self._send_request(request, attempt, "POST", f"{path}?alt=sse", sent_body)
            reader = ReplyReader(attempt, _get_search_settings(request, body))
            return Reply(frames=_iter_frames(response, reader.relay_stream))
        answer = self._send_request(request, attempt, "POST", path, sent_body).read()
        ReplyReader(attempt).read_unary(answer)
        return Reply(answer)

    def _send_interaction(self, request: Request, attempt: Attempt, body: bytes) -> Reply:
        model = attempt.model
        if model != request.model:
            body = interaction_request.replace_model(body, model)
        response = self._send_request(
            request, attempt, "POST", f"/{request.version}/{Operation.INTERACT}", body
        )
        if request.streamed:
            # The client of a background run needs its id at once.
            relay = partial(
                interaction_reply.relay_stream,
                attempt=attempt,
                buffer_start=not request.creates,
                request_body=_get_search_settings(request, body),
            )
            return Reply(frames=_iter_frames(response, relay))
        interaction_reply.check_unary_reply(answer := response.read(), attempt)
        return Reply(answer)

    def _classify_error(
        self, error: ApiError, error_body: Any, request: Request, attempt: Attempt
    ) -> ApiError:
        names_resources = bool(request.pinned_backend or request.metadata.names_resources)
        return attach_upstream_code(
            classify_error(error, names_resources=names_resources), error_body
        )


def _build_model_path(request: Request, model: str) -> str:
    return f"/{request.version}/models/{quote(model, safe='')}"


def _get_search_settings(request: Request, body: bytes) -> bytes:
    """Return what a stream needs of `body`, since it must not retain the prompt."""
    return extract_search_settings(body) if request.metadata.bounds.search_prompts else b"{}"


def _relay_chunks(chunks: Iterable[bytes]) -> Frames:
    chunks = iter(chunks)
    yield next(chunks, b"")  # Even an empty file makes one frame.
    yield from chunks


def _iter_frames(response: Response, relay: Callable[[Iterable[bytes]], Frames]) -> Frames:
    chunks = response.iter_chunks()
    try:
        yield from relay(chunks)
    except ApiError as error:
        error.from_bridge = response.is_from_a_bridge
        raise
    finally:
        chunks.close()


def _replace_model(body: bytes, model: str) -> bytes:
    """Replace each model name in `body` with `model`. Google compares them with the URL."""
    request = json.decode_request(body, json.OBJECT)
    for field in ("generateContentRequest", "generate_content_request", "requests", None):
        inner = request.get(field) if field else request
        for each in inner if isinstance(inner, list) else [inner]:
            if each and "model" in each:
                each["model"] = f"models/{model}"
    return json.encode(request)
