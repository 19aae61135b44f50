"""Translate `/v1/images/generations` and `/v1/images/edits`."""

import base64
import io
import math
import re
import threading
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.formats import json
from gemini_bridge.formats.chat.frontend.request import read_parameters
from gemini_bridge.formats.gemini.for_frontends.media import build_file_part
from gemini_bridge.formats.gemini.for_frontends.media_types import detect_type
from gemini_bridge.formats.media.frontend import base
from gemini_bridge.formats.media.frontend.base import MediaTranslator, Part, Upload, Uploads

Size = tuple[int, int]

_FORMATS = ("png", "jpeg", "webp")
# The ratios that every Gemini image model accepts.
_ASPECT_RATIOS = (
    *((1, 1), (2, 3), (3, 2), (3, 4), (4, 3)),
    *((4, 5), (5, 4), (9, 16), (16, 9), (21, 9)),
)
_DEFAULT_PIXEL_COUNT = 2**20
# A PNG, and its base64 copy in the response.
_MEMORY_BYTES_PER_PIXEL = 4
# The pixel counts above which each larger size is requested.
_IMAGE_SIZES = ((6_000_000, "4K"), (2_000_000, "2K"))
_MAX_EDGE, _MAX_RATIO = 4096, 3
_DEFAULT_QUALITY = 95
_match_size = re.compile(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})").fullmatch
# A decoded 4K image takes 64 MB, so only one is converted at a time.
_CONVERSION_LOCK = threading.Lock()


class _ImageReference(Struct):
    image_url: str | None = None
    file_id: str | None = None


class _Request(Struct):
    prompt: Annotated[str, Meta(min_length=1)]
    model: str | None = None
    images: list[_ImageReference] = []
    n: Annotated[int, Meta(ge=1, le=10)] | None = None
    size: str | None = None
    output_format: str | None = None
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    response_format: Literal["url", "b64_json"] | None = None
    background: str | None = None
    stream: bool | None = None
    # Hints that Gemini has no field for.
    quality: Any = None
    style: Any = None
    moderation: Any = None
    input_fidelity: Any = None
    partial_images: Any = None


class ImageGeneration(MediaTranslator):
    suggested_model = "gemini-3.1-flash-image"
    _event_type = "image_generation.completed"

    def __init__(self, body: bytes, uploads: Uploads, now: float) -> None:
        self._options = options = read_parameters(body, _Request)
        super().__init__(options.model or "")
        self._created = int(now)
        self._size = _parse_size(options.size)
        self._format = options.output_format or "png"
        if self._format not in _FORMATS:
            problem = f"'{self._format:.20}' cannot be produced. Use png, jpeg or webp."
            raise BadParameter("output_format", problem)
        if options.background not in (None, "auto", "opaque"):
            raise BadParameter("background", "must be opaque or auto: Gemini has no transparency.")
        config: dict[str, Any] = {"responseModalities": ["TEXT", "IMAGE"]}
        if self._size:
            config["imageConfig"] = _build_image_config(*self._size)
        parts = [*self._build_image_parts(uploads), {"text": options.prompt}]
        self.request = base.build_request(parts, config)
        self.request_count = options.n or 1
        pixel_count = max(math.prod(self._size or ()), _DEFAULT_PIXEL_COUNT)
        self.response_memory_bytes = self.request_count * pixel_count * _MEMORY_BYTES_PER_PIXEL
        self.content_type = base.EVENT_STREAM_TYPE if options.stream else base.JSON_TYPE
        self._images: list[bytes] = []
        self._output_size = ""

    def add_parts(self, parts: Sequence[Part]) -> None:
        with _CONVERSION_LOCK:  # An image before the last is a draft.
            self._images.append(self._convert_image(self.get_blobs(parts, "image")[-1].data))

    def write_body(self) -> bytes:
        image_tokens = base.count_tokens(self.usage.prompt_media, "IMAGE")
        details = {"image_tokens": image_tokens, "text_tokens": self.usage.prompt - image_tokens}
        common: dict[str, Any] = {
            "output_format": self._format,
            "size": self._output_size,
            "background": "opaque",
            "usage": base.format_usage(self.usage) | {"input_tokens_details": details},
        }
        if self._options.stream:
            common |= {"created_at": self._created, "quality": "auto"}
            return b"".join(
                base.encode_event(self._event_type, b64_json=image, **common)
                for image in self._images
            )
        data = [self._build_entry(image) for image in self._images]
        return json.encode({"created": self._created, "data": data, **common})

    def _build_image_parts(self, uploads: Uploads) -> list[dict[str, Any]]:
        base.check_uploads(uploads)
        if self._options.images:
            raise BadParameter("images", "applies only to /v1/images/edits.")
        return []

    def _build_entry(self, image: bytes) -> dict[str, Any]:
        if self._options.response_format == "url":  # The bridge stores no image.
            return {"url": f"data:image/{self._format};base64,{base64.b64encode(image).decode()}"}
        return {"b64_json": image}  # JSON writes bytes as base64.

    def _convert_image(self, data: bytes) -> bytes:
        """Return the image `data` in the requested format and size, unchanged if it has them."""
        from PIL import Image, ImageOps

        quality, output = self._options.output_compression, io.BytesIO()
        try:
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                size = self._size or image.size
                self._output_size = "{}x{}".format(*size)
                is_unchanged = (image.format, image.size) == (self._format.upper(), size)
                if is_unchanged and (quality is None or self._format == "png"):
                    return data
                fitted = ImageOps.fit(image.convert("RGB"), size, Image.Resampling.LANCZOS)
        except (OSError, Image.DecompressionBombError):
            raise ApiError(502, "The upstream's image could not be decoded.") from None
        quality = _DEFAULT_QUALITY if quality is None else quality
        # For a photograph, run-length encoding is zlib's fastest strategy that compresses well.
        fitted.save(output, self._format, quality=quality, compress_type=zlib.Z_RLE)
        return output.getvalue()


class ImageEdit(ImageGeneration):
    _event_type = "image_edit.completed"

    def _build_image_parts(self, uploads: Uploads) -> list[dict[str, Any]]:
        base.check_uploads(uploads, "image")
        parts = [_build_upload_part(upload) for upload in uploads.get("image", ())]
        references, self._options.images = self._options.images, []
        for index, each in enumerate(references):
            path = f"images[{index}]"
            parts.append(build_file_part(each.image_url, each.file_id, "image/png", path, None))
        if not parts:
            raise BadParameter("image", "is required, as a file in multipart/form-data.")
        return parts


def _build_upload_part(upload: Upload) -> dict[str, Any]:
    data = base64.b64encode(upload.data).decode()
    mime_type = detect_type(data) or upload.content_type  # Clients mislabel JPEG as PNG.
    if not mime_type.startswith("image/"):
        raise BadParameter("image", "must be a PNG, JPEG or WebP file.")
    return {"inlineData": {"mimeType": mime_type, "data": data}}


def _parse_size(size: str | None) -> Size | None:
    if size in (None, "", "auto"):
        return None
    if match := _match_size(size or ""):
        width, height = map(int, match.groups())
        if max(width, height) <= min(_MAX_EDGE, _MAX_RATIO * min(width, height)):
            return width, height
    raise BadParameter(
        "size",
        f"must be auto, or WIDTHxHEIGHT with edges of at most {_MAX_EDGE} pixels "
        f"and a ratio of at most {_MAX_RATIO}:1.",
    )


def _build_image_config(width: int, height: int) -> dict[str, str]:
    ratio = min(_ASPECT_RATIOS, key=lambda each: abs(math.log(each[0] / each[1] * height / width)))
    config = {"aspectRatio": "{}:{}".format(*ratio)}
    if image_size := next((name for count, name in _IMAGE_SIZES if width * height > count), None):
        config["imageSize"] = image_size
    return config
