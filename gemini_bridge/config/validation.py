"""Parses and validates settings. Each error names the setting's location and the fix."""

import difflib
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from gemini_bridge.config.model import Settings
from gemini_bridge.core.errors import ConfigError

S = TypeVar("S", bound=msgspec.Struct)

# Rewrites msgspec's validation messages in TOML terms.
_MESSAGE_REPLACEMENTS = {
    "Object missing required field": "add a line for",
    "Expected": "it must be",
    ", got": ", not",
    " | null": "",
    "`array | str`": "a name in quotes, or a list of them",
    "`int`": "a whole number",
    "`float`": "a decimal number",
    "`str`": "text in quotes",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
}


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean `{matches[0]}`?" if matches else f"Use one of: {', '.join(choices)}."


def parse_table(value: Any, struct_type: type[S], location: str) -> S:
    """Convert the TOML table `value` to `struct_type`. Unknown keys raise `ConfigError`."""
    if not isinstance(value, dict):
        raise ConfigError(f"{location} must be a table of `key = value` lines.")
    known_keys = struct_type.__struct_encode_fields__
    for key in value:
        if key not in known_keys:
            raise ConfigError(
                f"{location}: unknown key `{key}`. {format_suggestion(key, known_keys)}"
            )
    try:
        return msgspec.convert(value, struct_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, key = str(error).partition(" - at `$.")
        for original, replacement in _MESSAGE_REPLACEMENTS.items():
            message = message.replace(original, replacement)
        raise ConfigError(f"{location}: {'`' + key + ': ' if key else ''}{message}.") from None


def parse_model_pattern(text: str, location: str) -> str:
    """Return the pattern in `text`. Reject one that cannot match, which misroutes prompts."""
    pattern = text.strip().removeprefix("models/")
    if re.search(r"[^\w.:@+/*?\[\]!-]|(?<!\w)\.[*+]", pattern, re.ASCII):
        raise ConfigError(
            f"{location}: no model matches {text!r}. Write one name with `*` and `?` as wildcards, "
            'such as "gemini-*". It is not a list or a regular expression.'
        )
    return pattern


def parse_base_url(url: str, location: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or "@" in parts.netloc or " " in url:
        raise ConfigError(
            f"{location} must be an address such as https://host or http://127.0.0.1:11434/v1, "
            "with no query and no password."
        )
    return url.rstrip("/")


def parse_gemini_url(url: str, location: str) -> str:
    """Return `url` without a trailing API version, since each request specifies its own."""
    url = parse_base_url(url, location)
    if suffix := re.search(r"(?<!/)/v1\w*/(openai|models|chat)\b.*", url):
        raise ConfigError(
            f"{location} ends in {suffix[0]}, but a Gemini backend takes the address of the whole "
            f"API, not of its OpenAI-compatible part or one method. Write {url[: suffix.start()]}."
        )
    return re.sub(r"(?<!/)/v1(beta)?$", "", url)


def parse_api_keys(text: str, location: str) -> list[str]:
    """Return the distinct keys in the comma-separated `text`."""
    keys = list(dict.fromkeys(filter(None, (key.strip().strip("\"'") for key in text.split(",")))))
    if not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise ConfigError(
            f"{location} contains a space or a character that is invalid in a key. "
            "Paste it again, with commas between several keys."
        )
    return keys


def find_config_warnings(settings: Settings) -> Iterator[str]:
    if settings.tracing.warning:
        yield settings.tracing.warning
    file, routes = settings.config_file, settings.routes
    for index, route in enumerate(routes):
        for earlier in routes[:index]:
            # A `?` or a set would match the later pattern's wildcards as if they were letters.
            if not set("?[") & set(earlier.match) and fnmatchcase(route.match, earlier.match):
                yield (
                    f'{file}: the route for "{route.match}" is never used, because the one for '
                    f'"{earlier.match}" comes first. Move it up.'
                )
                break
    routed = settings.routed_backend_names
    for backend in settings.backends:
        if not backend.traits.serves_gemini and backend.name not in routed:
            yield f"{backend.origin} is never used. Name it in a route's `to` or `fallback`."


def parse_context_cache(value: str, location: str) -> bool:
    """Return whether `value` enables automatic context caching."""
    if value.lower() not in ("auto", "off"):
        raise ConfigError(f'{location} is {value!r}. Set it to "auto" or "off".')
    return value.lower() == "auto"
