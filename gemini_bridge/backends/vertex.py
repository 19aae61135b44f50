"""Gemini and Claude on Vertex AI.

Each adapter builds its own vendor's request, and converts the path and body as it sends them.
"""

import re
from dataclasses import replace as replace_config
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec.structs import replace

from gemini_bridge.backends.anthropic import AnthropicBackend
from gemini_bridge.backends.base import Backend
from gemini_bridge.backends.gemini import GeminiBackend
from gemini_bridge.config.model import VERTEX_URL
from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError, KeyRejected, Overloaded, Unreachable
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Reply, Request, transform_reply
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.backend import vertex
from gemini_bridge.formats.gemini.errors import classify_error
from gemini_bridge.formats.gemini.for_backends.request import (
    UnsupportedFeature,
    build_unsupported_error,
)
from gemini_bridge.formats.gemini.replies import check_other_reply
from gemini_bridge.formats.interactions.errors import attach_upstream_code
from gemini_bridge.providers.http import Response
from gemini_bridge.providers.vertex import VertexProvider

# `v1` has rejected the ids of function calls.
_VERSION = "/v1beta1"
# Vertex AI ignores or rejects a tier in the body.
_TIER_HEADER = "X-Vertex-AI-LLM-Shared-Request-Type"
_GEMINI_PATH = re.compile(r"/v1\w*/((\w+).*)")
_MISSING_APIS = {"batches": "batches", "fileSearchStores": "File Search"}
# Later Gemini models reject `:predict`.
_PREDICT_MODEL = re.compile(r"(?!gemini-)|gemini-embedding-001")
_NAMED_QUOTA = re.compile(r"quota exceeded for", re.IGNORECASE)
_MISSING_ROLE = re.compile(r"Permission '?aiplatform\.endpoints\.predict'? denied")
_CHECK_MODEL = "gemini-3.5-flash"
_CHECK_MODEL_COUNT = 8
_CHECK_PROMPT = b'{"contents":[{"role":"user","parts":[{"text":"Hi"}]}]}'

_ANTHROPIC_VERSION = "vertex-2023-10-16"
_MODEL_DATE = re.compile(r"-(?=\d{8}$)")
# Vertex AI answers 400 to the betas of features that it lacks.
_UNSUPPORTED_BETAS = (
    *("prompt-caching-scope-", "files-api-", "message-batches-", "mcp-", "code-execution-"),
    *("web-fetch-", "oauth-"),
)


def _classify_platform_error(error: ApiError) -> ApiError | None:
    """Return the subclass of an error whose meaning is specific to Vertex AI, or `None`."""
    if error.code == 429 and not (
        _NAMED_QUOTA.search(error.message) or error.get_details("QuotaFailure")
    ):
        return Overloaded.copy_from(error)  # The location's shared capacity is exhausted.
    if error.code == 403 and _MISSING_ROLE.match(error.message):
        return KeyRejected.copy_from(error)
    return None


class VertexBackend(GeminiBackend):
    """One location. It serves Gemini itself, and Claude through `select_adapter`."""

    reports_limits = False
    accepts_options = True

    def __init__(self, provider: VertexProvider) -> None:
        super().__init__(provider)
        self._parent_path = provider.parent_path
        self._is_bridge = False
        self._claude = VertexClaudeBackend(provider)

    def select_adapter(self, model: str) -> Backend:
        return self if self.config.get_traits(model).serves_gemini else self._claude

    def accepts_format(self, format_name: str, model: str) -> bool:
        adapter = self.select_adapter(model)
        return adapter is not self and adapter.accepts_format(format_name, model)

    def convert_request(self, request: Request, attempt: Attempt) -> Request:
        if (adapter := self.select_adapter(attempt.model)) is not self:
            return adapter.convert_request(request, attempt)
        return super().convert_request(request, attempt)

    def send(self, request: Request, attempt: Attempt) -> Reply:
        if (adapter := self.select_adapter(attempt.model)) is not self:
            return adapter.send(request, attempt)
        try:
            return self._send_operation(request, attempt)
        except UnsupportedFeature as error:
            raise error.add_backend_name(self.name, attempt.model or "Vertex AI") from None

    @property
    def server_name(self) -> str:
        return f"vertex{self._parent_path or ' express'}".replace("/", " ", 1)

    def list_models(self) -> list[str]:
        """Also count a prompt's tokens, since the list tests neither project nor location."""
        try:
            models = super().list_models()
            # Each location serves only some of the listed models.
            candidates = [name for name in models if re.match(r"gemini-\d.*flash(-lite)?$", name)]
            *others, last = sorted(candidates)[-_CHECK_MODEL_COUNT:] or [_CHECK_MODEL]
            if not any(map(self._serves_model, reversed(others))):
                self._count_check_prompt(last)
        except ApiError as error:
            error.message = f"{self._get_advice(error)} {error.message}".strip()
            raise
        return models

    def _serves_model(self, model: str) -> bool:
        try:
            self._count_check_prompt(model)
        except ApiError as error:
            if error.code != 404:
                raise
            return False
        return True

    def _count_check_prompt(self, model: str) -> None:
        self.send(Request(Operation.COUNT, model, _CHECK_PROMPT), Attempt(model=model))

    def _get_advice(self, error: ApiError) -> str:
        """Return a sentence that names the setting which caused `error`, or ""."""
        project, location = self.config.project, self.config.location
        if "SERVICE_DISABLED" in error.reasons:
            return f"Enable aiplatform.googleapis.com in the project '{project}'."
        if any(reason.startswith("CONSUMER_") for reason in error.reasons):
            return f"The project '{project}' does not exist or is suspended. Check `project`."
        if _MISSING_ROLE.match(error.message):
            return f"Grant roles/aiplatform.user to the credentials in the project '{project}'."
        is_unreachable = isinstance(error, Unreachable) and self.name in error.message
        if project and (error.code in (400, 404) or is_unreachable):
            return f"The location '{location}' is unreachable or has no Gemini. Check `locations`."
        return ""

    def _send_operation(self, request: Request, attempt: Attempt) -> Reply:
        operation = request.operation
        if operation is Operation.LIVE:
            raise build_unsupported_error("Live sessions, which the bridge lacks on Vertex AI")
        if operation.is_embedding and _PREDICT_MODEL.match(attempt.model):
            return self._send_prediction(request, attempt)
        if operation is Operation.DESCRIBE:
            entry = vertex.build_model_entry({"name": attempt.model})
            if self._parent_path:
                super().send(request, attempt)  # A 404 shows that the model does not exist.
            return Reply(json.encode(entry))
        is_resource = operation is Operation.RESOURCE
        resource, collection = _parse_path(request.path) if is_resource else ("", "")
        if collection == "models":
            if resource.startswith("models/"):  # Only the library's SDK client sends these.
                method = resource.partition(":")[2][:40] or "operations"
                raise build_unsupported_error(f"`{method}`, which the bridge lacks on Vertex AI")
            return self._list_publisher_models(request, attempt)
        reply = super().send(request, attempt)
        if collection == "cachedContents":
            return Reply(vertex.restore_cache_names(reply.body))
        if operation.is_generation:
            return transform_reply(
                reply, vertex.add_citation_sources, vertex.add_stream_citation_sources
            )
        return reply

    def _list_publisher_models(self, request: Request, attempt: Attempt) -> Reply:
        if not self._parent_path:
            return Reply(b'{"models":[]}')  # Express mode has no model list.
        # Vertex AI's largest page is smaller than the Gemini API's.
        path = re.sub(r"pageSize=\d+", "pageSize=100", request.path)
        page = json.decode_reply(
            self._send_request(request, attempt, "GET", path).read(), json.OBJECT
        )
        page["models"] = list(map(vertex.build_model_entry, page.pop("publisherModels", ())))
        return Reply(json.encode(page))

    def _send_prediction(self, request: Request, attempt: Attempt) -> Reply:
        is_batch = request.operation is Operation.BATCH_EMBED
        body = vertex.build_prediction(request.body, is_batch)
        path = f"{_VERSION}{self._parent_path}/publishers/google/models/"
        path += f"{quote(attempt.model, safe='@')}:predict"
        response = super()._send_request(request, attempt, "POST", path, body)
        answer = vertex.translate_predictions(response.read(), is_batch)
        check_other_reply(answer, attempt, may_be_empty=False)
        return Reply(answer)

    def _send_request(
        self, request: Request, attempt: Attempt, method: str, path: str, body: bytes = b""
    ) -> Response:
        if path != "/":
            path, body = self._convert_path(method, path), self._convert_body(request, body)
        if request.operation.is_generative and (tier := request.metadata.service_tier):
            request = replace(request, headers={**(request.headers or {}), _TIER_HEADER: tier})
        return super()._send_request(request, attempt, method, path, body)

    def _convert_path(self, method: str, path: str) -> str:
        resource, collection = _parse_path(path)
        if collection == "models":
            parent_path = "" if method == "GET" else self._parent_path
            return f"{_VERSION}{parent_path}/publishers/google/{resource}"
        if collection not in ("cachedContents", "interactions"):
            api = _MISSING_APIS.get(collection, "the Files API")
            raise build_unsupported_error(f"requests for {api}, which only the Gemini API has")
        self._require_project(f"`{collection}`")
        return f"{_VERSION}{self._parent_path}/{resource}"

    def _convert_body(self, request: Request, body: bytes) -> bytes:
        operation = request.operation
        if operation.is_generation:
            return vertex.adapt_generation(body, request.metadata, self._parent_path)
        if operation is Operation.INTERACT and request.metadata.service_tier:
            return vertex.remove_service_tier(body)
        if operation is Operation.COUNT:
            return vertex.adapt_count(body)
        if operation.is_embedding:
            self._require_project(f"`{operation}` with this model")
            return vertex.adapt_embedding(body, operation is Operation.BATCH_EMBED)
        if body and request.path.partition("?")[0].endswith("/cachedContents"):
            return vertex.adapt_cache(body, self._parent_path)
        return body

    def _require_project(self, feature: str) -> None:
        if not self._parent_path:
            raise build_unsupported_error(f"{feature}, which Vertex AI's express mode lacks")

    def _classify_error(
        self, error: ApiError, error_body: Any, request: Request, attempt: Attempt
    ) -> ApiError:
        # Any other 403 may concern a bucket or a data store, and must not suspend the backend.
        classified = _classify_platform_error(error) or classify_error(error, names_resources=True)
        return attach_upstream_code(classified, error_body)


def _parse_path(path: str) -> tuple[str, str]:
    """Return the Gemini API's `path` without its version, and its first segment."""
    match = _GEMINI_PATH.fullmatch(path)
    return (match[1], match[2]) if match else ("", "")


class VertexClaudeBackend(AnthropicBackend):
    headers: ClassVar = dict(Backend.headers)

    def __init__(self, provider: VertexProvider) -> None:
        super().__init__(provider)
        self._parent_path = provider.parent_path
        # Signatures are bound to `base_url`, and Claude's are valid in every location.
        self.config = replace_config(self.config, base_url=VERTEX_URL)

    def _send_request(
        self, request: Request, attempt: Attempt, method: str, path: str, body: bytes = b""
    ) -> Response:
        if not self._parent_path:
            raise build_unsupported_error("Claude, which Vertex AI's express mode lacks")
        model = _MODEL_DATE.sub("@", attempt.model)
        endpoint = quote(model, safe="@")
        if method == "GET":
            path = f"{_VERSION}/publishers/anthropic/models/{endpoint.partition('@')[0]}"
            return super()._send_request(request, attempt, method, path)

        headers = {name.lower(): value for name, value in (request.headers or {}).items()}
        headers.pop("anthropic-version", None)
        betas = [name.strip() for name in headers.pop("anthropic-beta", "").split(",")]
        betas = [name for name in betas if name and not name.startswith(_UNSUPPORTED_BETAS)]
        fields: dict[str, Any] = json.decode_request(body, json.FIELDS)
        fields["anthropic_version"] = _ANTHROPIC_VERSION
        if "/count_tokens" in path:  # It rejects betas that generation accepts.
            fields["model"], endpoint = model, "count-tokens:rawPredict"
        else:
            fields.pop("model", None)
            is_streamed = bytes(fields.get("stream", b"")) == b"true"
            endpoint += ":streamRawPredict" if is_streamed else ":rawPredict"
            headers |= {"anthropic-beta": ",".join(betas)} if betas else {}
        path = f"/v1{self._parent_path}/publishers/anthropic/models/{endpoint}"
        request = replace(request, headers=headers)
        return super()._send_request(request, attempt, method, path, json.encode(fields))

    def _classify_error(
        self, error: ApiError, error_body: Any, request: Request, attempt: Attempt
    ) -> ApiError:
        if classified := _classify_platform_error(error):
            return classified
        if isinstance(error_body, dict) and "status" in error_body:  # Google's envelope.
            return classify_error(error, names_resources=True)
        return super()._classify_error(error, error_body, request, attempt)
