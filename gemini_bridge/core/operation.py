"""The operations that a request can ask for, and the properties that the engine acts on."""

from enum import StrEnum
from typing import Self


class Operation(StrEnum):
    """Each value is the name in logs and reports, and for a model method also in its path."""

    GENERATE = "generateContent", "model_method metered generation generative"
    STREAM = "streamGenerateContent", "model_method metered generation generative"
    EMBED = "embedContent", "model_method metered embedding"
    BATCH_EMBED = "batchEmbedContents", "model_method metered embedding"
    COUNT = "countTokens", "model_method"
    # Creates an interaction. Its body and its reply are in that API's own format.
    INTERACT = "interactions", "metered generative"
    # One turn of a Live API session. The first turn's body is the session's setup message.
    LIVE = "bidiGenerateContent", "metered"
    DESCRIBE = "get", "management"
    # Anything that is not about one model: the model list, files, caches.
    RESOURCE = "resource", "management"
    # A route that the bridge does not have. It is recorded, and never dispatched.
    UNSERVED = "unserved", ""

    # It follows `models/MODEL:` in a path.
    is_model_method: bool
    # It consumes a model's quota.
    is_metered: bool
    # Its body is a `GenerateContentRequest`.
    is_generation: bool
    # It is a generation or an interaction, and so can have tools and a service tier.
    is_generative: bool
    is_embedding: bool
    # It is not retried through an outage.
    is_management: bool

    def __new__(cls, value: str, properties: str = "") -> Self:
        operation = str.__new__(cls, value)
        operation._value_ = value
        for name in (
            "model_method",
            "metered",
            "generation",
            "generative",
            "embedding",
            "management",
        ):
            setattr(operation, f"is_{name}", name in properties.split())
        return operation


MODEL_METHODS = {each.value: each for each in Operation if each.is_model_method}
