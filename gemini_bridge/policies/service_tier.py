"""Sends a member's generation requests in the service tier of its key."""

from msgspec.structs import replace

from gemini_bridge.core.context import Attempt, RequestContext, parse_service_tier
from gemini_bridge.core.request import GEMINI_FORMAT, Request
from gemini_bridge.engine.policy import Policy
from gemini_bridge.formats import json


class ServiceTier(Policy):
    """The key's tier overrides the request's, since the admin chose what the key may cost."""

    def check(self, request: Request, context: RequestContext) -> Request:
        """Set the tier in the metadata, from which the router and the gate read it."""
        return _set_metadata_tier(request) if _has_member_tier(request) else request

    def before_attempt(
        self, request: Request, context: RequestContext, attempt: Attempt
    ) -> Request:
        """Set the tier in the body, whose format is known only now."""
        if not _has_member_tier(request) or request.format != GEMINI_FORMAT:
            return request  # A backend reads a relayed request's tier from its metadata.
        field = "serviceTier" if request.operation.is_generation else "service_tier"
        body = set_service_tier(request.body, request.member.service_tier or "", field)
        return replace(_set_metadata_tier(request), body=body)


def set_service_tier(body: bytes, tier: str, field: str = "serviceTier") -> bytes:
    """Return `body` with `field` set to `tier`. The order of the other fields is kept."""
    fields = json.decode_request(body, json.FIELDS)
    fields.pop("serviceTier", None)
    fields.pop("service_tier", None)
    return json.encode({**fields, field: tier})


def _has_member_tier(request: Request) -> bool:
    return bool(request.member.service_tier) and request.operation.is_generative


def _set_metadata_tier(request: Request) -> Request:
    tier = parse_service_tier(request.member.service_tier)
    return replace(request, metadata=replace(request.metadata, service_tier=tier))
