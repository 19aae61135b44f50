"""One Gemini endpoint for a team, and its engine as a Python class."""

from gemini_bridge.core.errors import ApiError, ConfigError
from gemini_bridge.interface import GeminiInterface
from gemini_bridge.library.errors import (
    AuthenticationError,
    BlockedError,
    RateLimitError,
    ReplyError,
    RequestError,
    TruncatedError,
    UnavailableError,
)

__all__ = [
    "ApiError",
    "AuthenticationError",
    "BlockedError",
    "ConfigError",
    "GeminiInterface",
    "RateLimitError",
    "ReplyError",
    "RequestError",
    "TruncatedError",
    "UnavailableError",
]
