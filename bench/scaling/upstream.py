"""One fake server for every vendor, which parses no large body and sends a reply in one write."""

import itertools
import re
import time
from collections import deque
from urllib.parse import parse_qsl

from joserfc import jwt
from joserfc.jwk import RSAKey

from bench import replies
from tests.support.gemini import build_error
from tests.support.upstream import FakeResponse
from tests.support.vertex import FakeVertex

CLIENT_ID, EMAIL = "bridge", "lead@example.com"
# A prompt that has this text is reported as served by implicit caching.
IMPLICIT_CACHE_TEXT = "Go on, from the implicit cache."
# Google rejects this spelling of a tuple.
TUPLE_ITEMS = re.compile(rb'"items": ?\[')
_CACHE_NAME = re.compile(rb'"cachedContent":"cachedContents/(\d+)-')


class ScalingUpstream(FakeVertex):
    """It also serves context caches, Vertex AI's access tokens and an OIDC provider."""

    def __init__(self):
        super().__init__()
        self.base_url, self.received = self.url, deque(maxlen=1)
        self._sequence_numbers = itertools.count()
        self._signing_key = RSAKey.generate_key(auto_kid=True)
        # The latest generation request, and the reply that replaces the text for a unary one.
        self.last_generation, self.media_reply = None, None

    def build_default_response(self, request):
        if request.path.startswith("/oidc/"):
            return FakeResponse(self._handle_oidc(request))
        if "cachedContents" in request.path:
            tokens = len(request.body) // 4
            name = f"cachedContents/{tokens}-{next(self._sequence_numbers)}"
            return FakeResponse({"name": name, "usageMetadata": {"totalTokenCount": tokens}})
        self.last_generation = request
        if TUPLE_ITEMS.search(request.body):
            return build_error(400, "Invalid schema at tools[0]: `items` must be an object.")
        endpoint = request.path.rpartition("/")[2]
        encode_reply = replies.ENCODER_BY_ENDPOINT.get(endpoint, replies.encode_gemini)
        is_streamed = ":stream" in request.path or b'"stream":true' in request.body
        if not is_streamed and self.media_reply:
            return FakeResponse(self.media_reply)
        reply = b"".join(encode_reply(replies.build_text_chunks(), is_streamed))
        reply = replies.number_interaction(reply, next(self._sequence_numbers))
        cached = int(match[1]) if (match := _CACHE_NAME.search(request.body, 0, 100)) else 0
        tokens = len(request.body) // 4 + cached
        if IMPLICIT_CACHE_TEXT.encode() in request.body:
            cached = tokens
        usage = b'"promptTokenCount": %d, "cachedContentTokenCount": %d,'
        reply = reply.replace(b'"promptTokenCount": 12,', usage % (tokens, cached))
        return FakeResponse(chunks=[reply]) if is_streamed else FakeResponse(reply)

    def _handle_oidc(self, request):
        """Return the provider's document. The authorization code is the flow's nonce."""
        issuer = f"{self.url}/oidc"
        if request.path.endswith("/keys"):
            return {"keys": [self._signing_key.as_dict(private=False)]}
        if request.method == "GET":
            endpoints = {
                f"{name}_endpoint": f"{issuer}/{name}" for name in ("authorization", "token")
            }
            return {"issuer": issuer, "jwks_uri": f"{issuer}/keys", **endpoints}
        nonce, now = dict(parse_qsl(request.body.decode()))["code"], int(time.time())
        claims = {"iss": issuer, "aud": CLIENT_ID, "sub": "1", "iat": now, "exp": now + 600}
        claims |= {"nonce": nonce, "email": EMAIL, "email_verified": True}
        header = {"alg": "RS256", "kid": self._signing_key.kid}
        id_token = jwt.encode(header, claims, self._signing_key)
        return {"access_token": "unused", "token_type": "Bearer", "id_token": id_token}
