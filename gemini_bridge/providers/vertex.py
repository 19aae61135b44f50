"""One location of Vertex AI, with an access token or an API key."""

from collections.abc import Iterable, Mapping

from gemini_bridge.config import BackendConfig
from gemini_bridge.core.context import Attempt
from gemini_bridge.providers import Provider, compute_quota_id
from gemini_bridge.providers.http import Response


class VertexProvider(Provider):
    def __init__(self, config: BackendConfig, timeout: float) -> None:
        super().__init__(config, timeout)
        # The path between the API version and a resource. Express mode has none.
        self.parent_path = ""
        if config.project:
            self.parent_path = f"/projects/{config.project}/locations/{config.location}"
            # The quota belongs to the project and location, whatever the credentials.
            self.quota_id = compute_quota_id(f"{config.base_url}{self.parent_path}")
        self._tokens = None
        if not config.api_key:
            from gemini_bridge.providers.google_credentials import get_token_source

            self._tokens = get_token_source(config.credentials_json, config.origin)

    def get_secret(self) -> str:
        return self._tokens.access_token if self._tokens else super().get_secret()

    def send_request(
        self,
        attempt: Attempt,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] = b"",
    ) -> Response:
        """Send the request. After a 401, refresh the token and resend it once."""
        if not self._tokens:
            return super().send_request(attempt, method, path, headers, body)
        credentials = self._tokens.get_headers(attempt.client)
        response = super().send_request(attempt, method, path, {**headers, **credentials}, body)
        if response.status != 401:
            return response
        response.read()
        self._tokens.invalidate_token(credentials)
        credentials = self._tokens.get_headers(attempt.client)
        return super().send_request(attempt, method, path, {**headers, **credentials}, body)
