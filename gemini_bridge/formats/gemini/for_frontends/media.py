"""Build Gemini's media parts. URLs are forwarded, and never fetched by the bridge."""

import base64
from urllib.parse import unquote_to_bytes

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats.gemini.for_frontends.media_types import detect_type, get_type_from_name
from gemini_bridge.formats.gemini.for_frontends.turns import NewPart

_GENERIC_TYPES = ("", "application/octet-stream")


def build_url_part(url: str, default_type: str, path: str, filename: str | None = None) -> NewPart:
    """Return the part for `url`. `default_type` applies if no MIME type can be inferred."""
    scheme = url[:6].lower()
    if scheme.startswith(("https:", "http:", "gs:")):
        is_upload = "/v1beta/files/" in url  # Google knows its type.
        mime_type = None if is_upload else _infer_link_type(url, filename, default_type)
        return {"fileData": {"fileUri": url} | ({"mimeType": mime_type} if mime_type else {})}
    header, _, data = url.partition(",")
    if not scheme.startswith("data:") or not data:
        raise BadParameter(path, "must be an https:// address or data:TYPE;base64,DATA.")
    mime_type, *options = header[len("data:") :].lower().split(";")
    if "base64" not in options:
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    if mime_type in _GENERIC_TYPES:
        return _build_untyped_part(data, filename, default_type)
    return build_inline_part(mime_type, data)


def build_file_part(
    data: str | None, file_id: str | None, default_type: str, path: str, filename: str | None
) -> NewPart:
    """Return the part for OpenAI's file `data` (a data URL or base64) or uploaded `file_id`."""
    source = data or file_id or ""
    if ":" in source[:6]:
        return build_url_part(source, default_type, path, filename)
    if not data:
        raise BadParameter(
            f"{path}.file_id", "must be the `uri` of a file uploaded with Gemini's Files API."
        )
    return _build_untyped_part(data, filename, default_type)


def _infer_link_type(url: str, filename: str | None, default_type: str) -> str:
    url_path = url.partition("#")[0].partition("?")[0]
    if default_type.startswith("video/") and url_path.lower().endswith(".ts"):
        return "video/mp2t"  # An MPEG transport stream has the same suffix as TypeScript.
    return get_type_from_name(url_path) or get_type_from_name(filename or "") or default_type


def _build_untyped_part(data: str, filename: str | None, default_type: str) -> NewPart:
    part = build_inline_part(default_type, data)
    blob = part["inlineData"]
    blob["mimeType"] = (
        get_type_from_name(filename or "") or detect_type(blob["data"]) or default_type
    )
    return part


def build_inline_part(mime_type: str, data: str) -> NewPart:
    if "\n" in data:  # The `base64` command wraps its output.
        data = "".join(data.split())
    mime_type = "image/jpeg" if mime_type == "image/jpg" else mime_type
    return {"inlineData": {"mimeType": mime_type, "data": data}}
