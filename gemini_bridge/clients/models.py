"""Chooses the model that a client's set-up names."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from gemini_bridge.config import BackendConfig, Settings

EXAMPLE_MODEL = "gemini-flash-latest"
# The text models that google-genai names and Google has not retired, in order of preference.
_GOOGLE_MODELS = (
    *("gemini-pro-latest", "gemini-flash-lite-latest"),
    *("gemini-3.5-flash", "gemini-3.8-flash", "gemini-3.5-flash-lite", "gemini-3.1-pro-preview"),
    *("gemini-4-hydrogen", "gemini-4-neon", "gemini-4-carbon"),
    *("gemini-3-flash-preview", "gemma-4-31b-it", "gemma-4-26b-a4b-it"),
    # These have a shutdown date on the Gemini API or on Vertex AI.
    *("gemini-3.1-flash-lite", "gemini-3.7-flash", "gemini-3.6-flash", "gemini-2.5-flash-lite"),
)
# Matches a pattern, or the name of an embedding model.
_NOT_A_TEXT_MODEL = re.compile(r"[*?\[]|embed")


def choose_example_model(
    settings: Settings,
    patterns: Sequence[str] = (),
    used_models: Iterable[str] = (),
    can_call: Callable[[str], bool] = lambda model: True,
) -> str | None:
    """Return a text model that the bridge serves and `can_call` accepts, or `None`.

    `patterns` are the member's. `used_models` have answered requests, and are read lazily.
    """
    route_patterns = [route.match for route in settings.routes]
    route_models = [model for route in settings.routes for _, model in route.to if model]
    candidates = chain(
        _filter_served_models(settings, [EXAMPLE_MODEL], by_google=True),
        _filter_served_models(settings, [*patterns, *route_patterns]),
        (model for model in route_models if any(fnmatchcase(model, p) for p in route_patterns)),
        _filter_served_models(settings, used_models),
        _filter_served_models(settings, _GOOGLE_MODELS, by_google=True),
        # A route that names its targets' models accepts any name that matches it.
        (
            route.match.replace("*", "default")
            for route in settings.routes
            if all(model for _, model in route.to)
        ),
    )
    text_models = (model for model in candidates if not _NOT_A_TEXT_MODEL.search(model))
    return next(filter(can_call, text_models), None)


def _filter_served_models(
    settings: Settings, models: Iterable[str], *, by_google: bool = False
) -> Iterable[str]:
    """Yield the `models` that have a route. With `by_google`, other vendors do not know them."""
    gemini_backends = settings.gemini_backend_names
    for model in models:
        route = settings.find_route(model)
        if route is None:
            if gemini_backends or not settings.backends:
                yield model
        elif not by_google or any(to or name in gemini_backends for name, to in route.to):
            yield model


GEMINI_CONTEXT_SIZE = 1_048_576

# The first pattern that matches wins. An open model has no row: its server chooses the size.
_SIZES = {
    "gemini-*image*": 65_536,
    "gemini-*": GEMINI_CONTEXT_SIZE,
    "claude-[a-z]*-4-[6-9]*": 1_000_000,
    "claude-*-4*": 200_000,
    "claude-[a-z]*-5*": 1_000_000,
    "gpt-4o*": 128_000,
    "gpt-4.1*": 1_047_576,
    "gpt-5*chat*": 128_000,
    "gpt-5*-mini*": 272_000,
    "gpt-5*-nano*": 272_000,
    "gpt-5.[4-6]*": 922_000,
    "gpt-5*": 272_000,
    "gpt-6*": 922_000,
}


def get_context_size(settings: Settings, model: str) -> int | None:
    """Return the smallest context size in `to` of `model`'s route, or `None` if one is unknown.

    Fallbacks are ignored, since a smaller one would permanently reduce every session's context.
    """
    route = settings.find_route(model)
    if route is None:
        return _get_known_size(model)
    if route.context:
        return route.context
    backends = {backend.name: backend for backend in settings.backends}
    sizes = [
        _get_configured_size(backends[name]) or _get_known_size(target or model)
        for name, target in route.to
    ]
    return min(size or 0 for size in sizes) or None


def _get_known_size(model: str) -> int | None:
    name = model.rpartition("/")[2]  # As in OpenRouter's google/gemini-3.5-flash.
    return next((size for pattern, size in _SIZES.items() if fnmatchcase(name, pattern)), None)


def _get_configured_size(backend: BackendConfig) -> int | None:
    """Return Ollama's `num_ctx` from the backend's `options`, or `None`."""
    match backend.options:
        case {"extra_body": {"options": {"num_ctx": int(size)}}}:
            return size
    return None
