"""Sends one member's upstream resource requests during one client request."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.errors import Interrupted
from gemini_bridge.core.member import Member
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Reply
from gemini_bridge.formats import json


class ResourceClient(Struct, frozen=True):
    member: Member
    version: str
    context: RequestContext
    # Dispatches a request for the member, given the fields of a `Request`.
    dispatch_request: Callable[..., Reply]
    # The backend that the client requested for a new resource, if any.
    requested_backend: str | None = None
    # Client headers to forward with each upstream request.
    headers: Mapping[str, str] | None = None

    def send(self, backend: str | None, method: str, path: str, **fields: Any) -> Reply:
        """Send a request to `backend`. A relative `path` is prefixed with the API version."""
        if self.headers:
            fields["headers"] = self.headers
        path = path if path.startswith("/") else f"/{self.version}/{path}"
        return self.dispatch_request(
            Operation.RESOURCE, method=method, path=path, pinned_backend=backend, **fields
        )

    def download_file(self, backend: str, file: str) -> Reply:
        """Return a reply whose `frames` are the content of the generated `file`."""
        return self.send(backend, "GET", f"{file}:download?alt=media", streamed=True)


def parse_resource(reply: Reply, field: str | None = None) -> dict[str, Any]:
    document = json.decode_reply(reply.body, json.OBJECT)
    resource = document.get(field) if field else document
    if not isinstance(resource, dict) or not isinstance(resource.get("name"), str):
        raise Interrupted(502, "The upstream's response has no resource `name`.")
    return resource
