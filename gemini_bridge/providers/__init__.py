"""Where a backend's requests go: the endpoint, the credentials and the quota identity."""

import hashlib
from collections.abc import Iterable, Mapping

from gemini_bridge.config import BackendConfig
from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError
from gemini_bridge.formats import json
from gemini_bridge.providers.http import Response, Upstream

# Replacing a shorter key, such as a local server's dummy, would only garble messages.
_MIN_SECRET_LENGTH = 6
_KEY_HEADERS = {
    "google": ("x-goog-api-key", ""),
    "anthropic": ("x-api-key", ""),
    "openai": ("Authorization", "Bearer "),
}


def compute_quota_id(identity: str) -> str:
    """Return the id under which the gate stores the state of the quota with `identity`."""
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


class Provider:
    """An endpoint that takes a static API key. Paths lie under `base_url` less `url_suffix`."""

    def __init__(self, config: BackendConfig, timeout: float, url_suffix: str = "") -> None:
        self.config = config
        # The gate's state follows the key, whatever its name. A new key may be a new project.
        self.quota_id = compute_quota_id(f"{config.base_url} {config.api_key}")
        header, prefix = _KEY_HEADERS[config.traits.vendor]
        self._credentials = {header: prefix + config.api_key} if config.api_key else {}
        root = config.base_url.removesuffix(url_suffix)
        self.upstream = Upstream(f"Backend '{config.name}'", root, timeout)

    def get_auth_headers(self) -> Mapping[str, str]:
        """Return the credentials for one attempt."""
        return self._credentials

    def get_secret(self) -> str:
        """Return the credential that an upstream's error could repeat."""
        return self.config.api_key

    def send_request(
        self,
        attempt: Attempt,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] = b"",
    ) -> Response:
        """Return the response, whatever its status. Raises `Unreachable` or `Interrupted`."""
        headers = {**self.get_auth_headers(), **headers}
        return self.upstream.send_request(
            method, path, headers, body, attempt.client, attempt.on_sent, attempt.timeout_seconds
        )

    def redact_credentials(self, error: ApiError) -> None:
        """Remove the key from `error`, since upstreams repeat a rejected key."""
        key = self.get_secret()
        if len(key) >= _MIN_SECRET_LENGTH:
            error.message = error.message.replace(key, "[upstream key]")
            error.args = (error.code, error.message)
            details = json.encode(error.details).replace(json.encode(key)[1:-1], b"[upstream key]")
            error.details = json.ANY.decode(details)

    def close(self) -> None:
        self.upstream.close()
