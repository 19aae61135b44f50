"""The frontend for clients in Vertex mode. It ignores the project and location in a path."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from flask import Blueprint, request

from gemini_bridge.backends import catalog
from gemini_bridge.core.context import parse_service_tier
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.operation import MODEL_METHODS, Operation
from gemini_bridge.core.request import Reply, transform_reply
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini import vertex_clients
from gemini_bridge.policies.service_tier import set_service_tier
from gemini_bridge.web.exchange import Exchange
from gemini_bridge.web.frontends import gemini, messages, models
from gemini_bridge.web.google.context import (
    build_client,
    get_page_parameters,
    get_query_parameter,
    get_resources,
)
from gemini_bridge.web.views import DIRECT_VIEWS, View, api_view

blueprint = Blueprint("vertex", __name__)

# Vertex AI's v1 has features that the Gemini API has only in v1beta.
_UPSTREAM_VERSION = "v1beta"
_VERSION = "/<any(v1beta1, v1):version>"
_LOCATION = f"{_VERSION}/projects/<project>/locations/<location>"
_ROOTS = (_LOCATION, _VERSION)
# `/v1/cachedContents` belongs to the Gemini API.
_CACHE_ROOTS = (_LOCATION, "/v1beta1")
_FEATURES = {
    **dict.fromkeys(("predictLongRunning", "fetchPredictOperation"), "Veo's video generation"),
    "predict": "predictions other than text embeddings, such as Imagen's",
    "batchPredictionJobs": "Vertex AI's batch jobs",
    "tuningJobs": "tuning",
    "endpoints": "Vertex AI's endpoints",
    "publishers": "this publisher or method",
}
_CLAUDE_VERSION = re.compile(r"@(?:(\d{8})|default|latest)\Z")


def _add_routes(method: str, path: str, roots: tuple[str, ...] = _ROOTS) -> Callable[[View], View]:
    def register_view(view: View) -> View:
        for root in roots:
            blueprint.add_url_rule(root + path, view_func=view, methods=[method])
        return view

    return register_view


@_add_routes("POST", "/publishers/google/models/<path:target>")
@api_view(Operation.UNSERVED, direct=True)
def handle_google_method(exchange: Exchange, target: str, **_: str) -> Exchange:
    model, _separator, method = target.rpartition(":")
    exchange.context.model = model
    if method == "predict":
        return _predict_embeddings(exchange, model)
    if (operation := MODEL_METHODS.get(method)) is None:
        raise _build_unsupported_error(exchange, method)
    gemini.set_operation(exchange, operation, model)
    body = json.strip_bom(exchange.read_body())
    with json.lock_large_decode(body):
        body = _translate_body(exchange, operation, model, body)
    reply = exchange.dispatch_request(operation, model, version=_UPSTREAM_VERSION, body=body)
    translate = vertex_clients.translate_citations
    return exchange.set_reply(transform_reply(reply, translate, translate))


def _translate_body(exchange: Exchange, operation: Operation, model: str, body: bytes) -> bytes:
    if operation.is_embedding:
        is_batch = operation is Operation.BATCH_EMBED
        return vertex_clients.translate_embedding(body, model, is_batch=is_batch)
    if operation is Operation.COUNT:
        return vertex_clients.translate_count(body, model)
    tier = parse_service_tier(exchange.environ.get("HTTP_X_VERTEX_AI_LLM_SHARED_REQUEST_TYPE"))
    return vertex_clients.translate_generation(set_service_tier(body, tier) if tier else body)


def _predict_embeddings(exchange: Exchange, model: str) -> Exchange:
    body = json.strip_bom(exchange.read_body())
    with json.lock_large_decode(body):
        prediction = vertex_clients.EmbeddingPrediction(body)
    if not prediction.has_only_texts:
        raise _build_unsupported_error(exchange, "predict")
    for batch in prediction.iter_batches(model):
        reply = exchange.dispatch_request(Operation.BATCH_EMBED, model, body=batch)
        prediction.add_reply(reply.body)
    return exchange.set_reply(Reply(prediction.build_response()))


@_add_routes("POST", "/publishers/anthropic/models/<path:target>")
@api_view(Operation.UNSERVED, messages.ANTHROPIC, direct=True, admits=False)
def handle_anthropic_method(exchange: Exchange, target: str, **_: str) -> Exchange:
    """Forward the request to the Messages frontend, with its model in the body."""
    model, _separator, method = target.rpartition(":")
    if method not in ("rawPredict", "streamRawPredict"):
        exchange.admit_request()
        raise _build_unsupported_error(exchange, method)
    is_count = model == "count-tokens"

    def convert_body(body: bytes) -> bytes:
        fields: dict[str, Any] = json.decode_request(json.strip_bom(body), json.FIELDS)
        fields.pop("anthropic_version", None)
        _move_betas_to_header(exchange, fields)
        name = json.decode_request(bytes(fields.get("model", b"null")), json.ANY)
        if isinstance(name := name if is_count else model, str):
            # Anthropic's own id has a hyphen before the date, and routes are written for that id.
            fields["model"] = _CLAUDE_VERSION.sub(lambda m: f"-{m[1]}" if m[1] else "", name)
        if method == "streamRawPredict" and not is_count:
            fields["stream"] = True
        return json.encode(fields)

    exchange.convert_body = convert_body
    try:
        return DIRECT_VIEWS[messages.count_tokens if is_count else messages.create_message](
            exchange
        )
    finally:
        exchange.convert_body = None  # It refers to the exchange, which forms a reference cycle.


def _move_betas_to_header(exchange: Exchange, fields: dict[str, Any]) -> None:
    """Vertex AI also accepts betas in the body, which Anthropic's API rejects."""
    if (encoded := fields.pop("anthropic_beta", None)) is None:
        return
    betas = json.decode_request(bytes(encoded), json.ANY) or []
    if not isinstance(betas, list) or not all(
        isinstance(beta, str) and re.fullmatch(r"[\w.-]+", beta, re.ASCII) for beta in betas
    ):
        raise ApiError(400, "`anthropic_beta` must be a list of the names of betas.")
    header = exchange.environ.get("HTTP_ANTHROPIC_BETA")
    exchange.environ["HTTP_ANTHROPIC_BETA"] = ",".join(filter(None, (header, *betas)))


@_add_routes("GET", "/publishers/google/models")
@api_view(Operation.RESOURCE)
def list_models(exchange: Exchange, **_: str) -> Exchange:
    page = catalog.build_page(
        models.list_callable_models(exchange, _UPSTREAM_VERSION), *get_page_parameters()
    )
    page["publisherModels"] = list(map(vertex_clients.translate_model, page.pop("models")))
    return exchange.set_reply(Reply(json.encode(page)))


@_add_routes("GET", "/publishers/google/models/<model>")
@api_view(Operation.DESCRIBE)
def get_model(exchange: Exchange, model: str, **_: str) -> Exchange:
    reply = exchange.dispatch_request(Operation.DESCRIBE, model, method="GET")
    entry = json.decode_reply(reply.body, json.OBJECT) | {"name": f"models/{model}"}
    return exchange.set_reply(Reply(json.encode(vertex_clients.translate_model(entry))))


@_add_routes("GET", "/cachedContents", _CACHE_ROOTS)
@_add_routes("POST", "/cachedContents", _CACHE_ROOTS)
@_add_routes("GET", "/cachedContents/<identifier>", _CACHE_ROOTS)
@_add_routes("PATCH", "/cachedContents/<identifier>", _CACHE_ROOTS)
@_add_routes("DELETE", "/cachedContents/<identifier>", _CACHE_ROOTS)
@api_view(Operation.RESOURCE)
def handle_cache_request(
    exchange: Exchange, identifier: str = "", project: str = "", location: str = "", **_: str
) -> Exchange:
    caches, client = get_resources(exchange).caches, build_client(exchange, _UPSTREAM_VERSION)
    if request.method == "POST":
        body = vertex_clients.translate_cache_request(json.strip_bom(exchange.read_body()))
        reply = caches.create_cache(client, body)
    elif request.method == "PATCH":
        mask = get_query_parameter("updateMask", "update_mask")
        reply = caches.update(client, identifier, exchange.read_body(), mask)
    elif request.method == "DELETE":
        return exchange.set_reply(caches.delete(client, identifier))
    elif identifier:
        reply = caches.get(client, identifier)
    else:
        reply = caches.list_page(client, *get_page_parameters())
    # With only a key, Google's SDK for Python omits the project in some paths and sends "None".
    prefix = "" if project in ("", "None") else f"projects/{project}/locations/{location}/"
    return exchange.set_reply(Reply(vertex_clients.translate_cache_reply(reply.body, prefix)))


@blueprint.route(f"{_LOCATION}/<path:rest>", methods=("GET", "POST", "PUT", "PATCH", "DELETE"))
@api_view(Operation.UNSERVED)
def reject_unknown_route(exchange: Exchange, rest: str, **_: str) -> NoReturn:
    raise _build_unsupported_error(exchange, re.split("[/:]", rest)[0])


def _build_unsupported_error(exchange: Exchange, name: str) -> ApiError:
    """Return a 400 for the method or collection `name`. Most clients would retry a 501."""
    feature = _FEATURES.get(name) or f"Vertex AI's {name[:64]!r}"
    return ApiError(
        400,
        f"gemini-bridge does not serve {feature} ({exchange.context.route}), and sent nothing "
        "upstream. In Vertex mode it serves generation, token counts, embeddings, models and "
        "cachedContents for the publisher google, and messages for the publisher anthropic.",
        status="UNIMPLEMENTED",
    ).with_reason("ROUTE_NOT_SERVED")
