"""A fake Vertex AI and its token endpoint. It rejects what Google is known to reject."""

import base64
import functools
import itertools
import json
import re
import time
from dataclasses import replace
from urllib.parse import parse_qsl

from tests.support.anthropic_api import FakeAnthropic
from tests.support.gemini import FakeGemini, build_error, list_turns, to_camel_case, to_list
from tests.support.upstream import FakeResponse
from tests.support.vendor import VENDOR_KEY

PROJECT = "team-project"
LOCATIONS = ("eu", "europe-west4")
EXPRESS_KEY = "vertex-express-key-0001"
EMBEDDING_MODELS = ("gemini-embedding-001", "gemini-embedding-2", "text-embedding-005")
MODELS = ("gemini-2.5-flash", "gemini-3.5-flash", "veo-3.1-generate-001", *EMBEDDING_MODELS)

_PROJECT_NUMBER = "123456789012"
_KNOWN_LOCATIONS = ("global", "us", "eu", "europe-west4", "us-central1")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_PATH = re.compile(r"/(v1|v1beta1)(?:/projects/([^/]+)/locations/([^/]+))?/(.+)")
_MODEL_PATH = re.compile(r"publishers/(google|anthropic)/models(?:/([^/:]+)(?::(\w+))?)?")
_PROMPT_FIELDS = {"contents", "systemInstruction", "tools", "generationConfig"}
_GENERATION_FIELDS = _PROMPT_FIELDS | {
    *("toolConfig", "safetySettings", "cachedContent", "labels", "modelArmorConfig"),
}
_CACHE_FIELDS = _PROMPT_FIELDS | {"model", "toolConfig", "ttl", "expireTime", "displayName"}
_GEMINI_API_KEYS = re.compile(
    r'"(partMetadata|toolName|timeRangeFilter|fileSearch|mcpServers|enableEnhancedCivicAnswers)"'
)
_UNKNOWN_BETAS = re.compile(r"prompt-caching-scope|files-api|mcp-client|code-execution|web-fetch")


class _Rejection(Exception):
    def __init__(self, code, message, reason=None):
        info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}
        self.response = build_error(code, message, *([info] if reason else []))
        if code == 401:
            self.response.body["error"]["status"] = "UNAUTHENTICATED"


def _require_valid(condition, message, code=400, reason=None):
    if not condition:
        raise _Rejection(code, message, reason)


def _require_fields(fields, known):
    unknown = to_camel_case(fields).keys() - known
    _require_valid(
        not unknown, f'Invalid JSON payload received. Unknown name "{min(unknown or [""])}".'
    )


def build_capacity_error():
    """Return the 429 of a location's shared capacity, which names no limit and no delay."""
    return build_error(429, "Resource exhausted. Please try again later.")


@functools.cache
def _generate_private_key():
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, 1024)  # Each bridge validates it, in cubic time.


def _serialize_private_key():
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = _generate_private_key()
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def get_location(request):
    """Return the location in the path of `request`, or `None`."""
    return (match := _PATH.fullmatch(request.path)) and match[3]


class FakeVertex(FakeGemini):
    """Every location on one port. `model` scripts Gemini, and `claude.model` scripts Claude.

    `get_fault(location)` may return a response that replaces a model's.
    """

    def __init__(self, **options):
        self.claude = FakeAnthropic()
        self._numbers = itertools.count(1000)
        self.valid_tokens = set()
        super().__init__(key=EXPRESS_KEY, **options)

    def reset(self):
        self.get_fault = lambda location: None
        # Pairs of a location and a model that it lacks.
        self.missing_models = set()
        self.token_requests = []
        self.token_lifetime = 3600
        # If set, the token endpoint returns this response.
        self.token_fault = None
        self.has_role = True
        # If set, it replaces the `trafficType` that the request's header selects.
        self.traffic_type = None
        # By location and id.
        self.caches = {}
        # The message of each 400.
        self.rejections = []
        return super().reset()

    def close(self):
        super().close()
        self.claude.close()

    @property
    def credentials_json(self):
        """A service account's key file, whose `token_uri` is this server."""
        return json.dumps(
            {
                "type": "service_account",
                "project_id": PROJECT,
                "private_key": _serialize_private_key(),
                "client_email": f"bridge@{PROJECT}.iam.gserviceaccount.com",
                "token_uri": f"{self.url}/token",
            }
        )

    @property
    def environment(self):
        """The variables that `build_config` needs."""
        return {"VERTEX_CREDENTIALS": self.credentials_json}

    def build_config(self, locations=LOCATIONS, extra_lines="", project=PROJECT):
        """Return the TOML table of a backend named `vertex` that uses this server."""
        return (
            f'[backends.vertex]\nkind = "vertex"\nproject = "{project}"\nbase_url = "{self.url}"\n'
            f'locations = {json.dumps(locations)}\ncredentials_env = "VERTEX_CREDENTIALS"\n'
            f"{extra_lines}\n"
        )

    def revoke_tokens(self):
        self.valid_tokens.clear()

    def handle_request(self, request):
        if request.path == "/token":
            self.token_requests.append(request)
            return self.token_fault or self._issue_token(request)
        return super().handle_request(request)

    def _issue_token(self, request):
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        signed, _, signature = dict(parse_qsl(request.body.decode()))["assertion"].rpartition(".")
        _generate_private_key().public_key().verify(
            base64.urlsafe_b64decode(signature + "=="),
            signed.encode(),
            padding.PKCS1v15(),
            hashes.SHA256(),
        )
        claims = json.loads(base64.urlsafe_b64decode(signed.partition(".")[2] + "=="))
        if claims.get("scope") != _SCOPE:
            return FakeResponse({"error": "invalid_scope"}, 400)
        self.valid_tokens.add(token := f"ya29.access-token-{next(self._numbers)}")
        return FakeResponse({"access_token": token, "expires_in": self.token_lifetime})

    def build_default_response(self, request):
        route = _PATH.fullmatch(request.path)
        if not route or route[3] not in (None, *_KNOWN_LOCATIONS):
            return FakeResponse(
                b"<html>Error 404</html>", 404, headers={"Content-Type": "text/html"}
            )
        try:
            self._authorize_request(request, route[2])
            response = self._route_request(request, route[3], route[4])
        except _Rejection as rejection:
            response = rejection.response
        if response.status == 400:
            self.rejections.append(response.body["error"]["message"])
        return response

    def _authorize_request(self, request, project):
        if key := request.headers.get("x-goog-api-key"):
            _require_valid(key == self.key, f"API key not valid: {key}", 400, "API_KEY_INVALID")
            _require_valid(request.method == "POST", "API keys are not supported by this API.", 401)
        else:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            message = f"Request had invalid authentication credentials: {token}"
            _require_valid(token in self.valid_tokens, message, 401, "ACCESS_TOKEN_EXPIRED")
            _require_valid(project or request.method == "GET", "The path has no project.", 404)
        message = f"Permission denied on resource project {project}."
        _require_valid(
            project in (None, PROJECT, _PROJECT_NUMBER), message, 403, "CONSUMER_INVALID"
        )
        message = f"Permission 'aiplatform.endpoints.predict' denied on resource '{request.path}'."
        _require_valid(self.has_role or not project, message, 403, "IAM_PERMISSION_DENIED")

    def _route_request(self, request, location, resource):
        if location and resource.startswith("cachedContents"):
            return self._handle_cache(request, location, resource.partition("/")[2])
        if location and resource == "interactions":
            step = {"type": "model_output", "content": [{"type": "text", "text": "Hello."}]}
            usage = {"total_input_tokens": self.count_prompt_tokens(request)}
            return FakeResponse({"status": "completed", "steps": [step], "usage": usage})
        _require_valid(route := _MODEL_PATH.fullmatch(resource), "Not found.", 404)
        publisher, name, method = route.groups()
        if not name:
            _require_valid(not location, "Not found.", 404)
            entries = [{"name": f"publishers/google/models/{each}"} for each in MODELS]
            return FakeResponse({"publisherModels": entries})
        pattern = (
            r"claude-(?!.*-\d{8}$)|count-tokens" if publisher == "anthropic" else "gemini-|text-"
        )
        exists = re.match(pattern, name) and (location, name) not in self.missing_models
        message = f"Publisher Model `{name}` was not found or your project does not have access."
        _require_valid(exists, message, 404)
        if not method:
            return FakeResponse({"name": resource})
        if fault := self.get_fault(location):
            return fault
        _require_valid(
            location or not re.search("mbedContent|awPredict", method), "Not found.", 404
        )
        if publisher == "anthropic":
            return self._handle_claude(request, name, method)
        if name in EMBEDDING_MODELS:
            return self._handle_embedding(request.json, name, method)
        if method == "countTokens":
            self._check_prompt(request.json, _PROMPT_FIELDS, location)
            return FakeResponse({"totalTokens": self.count_prompt_tokens(request)})
        _require_valid(method in ("generateContent", "streamGenerateContent"), "Not found.", 404)
        self._check_prompt(request.json, _GENERATION_FIELDS, location)
        return self.handle_generation(request, name, streamed=method != "generateContent")

    def _check_prompt(self, body, known_fields, location):
        _require_fields(body, known_fields)
        _require_valid(
            not (key := _GEMINI_API_KEYS.search(json.dumps(body))), f"Unknown name {key}."
        )
        roles = {turn.get("role") for turn in to_list(body.get("contents"))}
        _require_valid(roles <= {"user", "model"}, "Please use a valid role: user, model.")
        for part in (part for _, parts in list_turns(body) for part in parts):
            file = to_camel_case(part.get("fileData") or {"mimeType": "absent"})
            _require_valid(file.get("mimeType"), "It has an empty mimeType parameter in fileData.")
        if name := to_camel_case(body).get("cachedContent"):
            match = re.fullmatch(
                rf"projects/[\w-]+/locations/{location}/cachedContents/(\d+)", name
            )
            _require_valid(match, "Invalid resource name of the cached content.")
            _require_valid((location, match[1]) in self.caches, "Cached content not found.", 404)

    request_fields = _GENERATION_FIELDS
    placeholders = ("skip_thought_signature_validator",)

    def generate(self, request, name, streamed):
        response = super().generate(request, name, streamed)
        if "cachedContent" in request.json and not streamed:
            usage, identifier = response.body["usageMetadata"], request.json["cachedContent"]
            cache = self.caches[get_location(request), identifier.rpartition("/")[2]]
            usage["cachedContentTokenCount"] = cache["usageMetadata"]["totalTokenCount"]
            usage["promptTokenCount"] += usage["cachedContentTokenCount"]
        return response

    def get_tier_fields(self, request):
        tier = request.headers.get("X-Vertex-AI-LLM-Shared-Request-Type")
        default = f"ON_DEMAND_{tier.upper()}" if tier else "ON_DEMAND"
        return {"trafficType": self.traffic_type or default}

    def get_partial_usage(self, usage):
        return {"trafficType": usage["trafficType"]}

    def _handle_embedding(self, body, name, method):
        takes_predict = name != "gemini-embedding-2"
        _require_valid(takes_predict == (method == "predict"), f"{name} does not support {method}.")
        if takes_predict:
            _require_fields(body, {"instances", "parameters"})
            _require_fields(body.get("parameters", {}), {"outputDimensionality", "autoTruncate"})
            predictions = []
            for instance in body["instances"]:
                _require_fields(instance, {"content", "taskType", "title"})
                values, statistics = [len(instance["content"]), 0.5], {"token_count": 3}
                predictions.append({"embeddings": {"values": values, "statistics": statistics}})
            return FakeResponse({"predictions": predictions})
        for each in (requests := body.get("requests", [body])):
            _require_fields(each, {"content", "embedContentConfig"})
        vectors = [{"values": [len(json.dumps(each["content"])), 0.5]} for each in requests]
        reply = {"embeddings": vectors} if "requests" in body else {"embedding": vectors[0]}
        return FakeResponse(reply | {"usageMetadata": {"promptTokenCount": 3 * len(vectors)}})

    def _handle_claude(self, request, name, method):
        body, betas = dict(request.json), request.headers.get("anthropic-beta", "")
        is_count = name == "count-tokens"
        _require_valid(
            not (betas if is_count else _UNKNOWN_BETAS.search(betas)), f"Unexpected {betas}."
        )
        _require_valid(
            body.pop("anthropic_version", None) or is_count, "anthropic_version is required."
        )
        _require_valid(("model" in body) == is_count, "model: Extra inputs are not permitted")
        expected_method = "streamRawPredict" if body.get("stream") else "rawPredict"
        _require_valid(method == expected_method, f"`stream` requires :{expected_method}.")
        body["model"] = body.get("model", name).partition("@")[0]
        headers = {"x-api-key": VENDOR_KEY, "anthropic-version": "2023-06-01"}
        return self.claude.handle_request(
            replace(
                request,
                target="/v1/messages/count_tokens" if is_count else "/v1/messages",
                headers=headers | ({"anthropic-beta": betas} if betas else {}),
                body=json.dumps(body).encode(),
            )
        )

    def _handle_cache(self, request, location, identifier):
        if request.method == "POST":
            self._check_prompt(request.json, _CACHE_FIELDS, location)
            prefix = f"projects/{PROJECT}/locations/{location}/publishers/google/models/"
            _require_valid(request.json["model"].startswith(prefix), "`model` must be a full path.")
            identifier = str(next(self._numbers))
            self.caches[location, identifier] = {
                "name": f"projects/{_PROJECT_NUMBER}/locations/{location}/cachedContents/"
                + identifier,
                "model": request.json["model"],
                "usageMetadata": {"totalTokenCount": self.count_prompt_tokens(request)},
            }
        elif not identifier:
            caches = [cache for key, cache in self.caches.items() if key[0] == location]
            return FakeResponse({"cachedContents": caches} if caches else {})
        _require_valid(
            cache := self.caches.get((location, identifier)), "Cached content not found.", 404
        )
        if request.method == "DELETE":
            del self.caches[location, identifier]
            return FakeResponse({})
        if request.method != "GET":
            expiry = time.gmtime(self.clock.now() + float(request.json.get("ttl", "3600s")[:-1]))
            default = time.strftime("%Y-%m-%dT%H:%M:%SZ", expiry)
            cache["expireTime"] = request.json.get("expireTime", default)
        return FakeResponse(cache)
