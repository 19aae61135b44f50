"""The types of the validated settings."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import platformdirs

from gemini_bridge.config.oidc import OidcConfig

GOOGLE_URL = "https://generativelanguage.googleapis.com"
VERTEX_URL = "https://aiplatform.googleapis.com"

Kind = Literal["gemini", "vertex", "openai", "anthropic"]
Count = Annotated[int, msgspec.Meta(ge=1, le=10**15)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=10**7)]
Dollars = Annotated[float, msgspec.Meta(ge=0, le=10**6)]


class KindTraits(NamedTuple):
    """What the rest of the bridge needs to know about a kind of backend."""

    # Whose prices apply, unless its address is another provider's.
    vendor: str
    # It takes Gemini's format, and serves every model name that no route matches.
    serves_gemini: bool = False
    # It has the Files API, and the other APIs that store resources in a project.
    stores_resources: bool = False
    # The most tokens that one of its models writes for one candidate.
    max_output_tokens: int = 128_000
    # It has explicit context caches.
    stores_caches: bool = False
    # It also serves Claude's models, which have the traits of the kind "anthropic".
    serves_claude: bool = False


KIND_TRAITS = {
    "gemini": KindTraits(
        "google", True, stores_resources=True, max_output_tokens=65_536, stores_caches=True
    ),
    "vertex": KindTraits(
        "google", True, max_output_tokens=65_536, stores_caches=True, serves_claude=True
    ),
    "openai": KindTraits("openai"),
    "anthropic": KindTraits("anthropic"),
}


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of one model on one backend. `None` means unlimited, or not discovered yet."""

    rpm: Count | None = None
    tpm: Count | None = None
    rpd: Count | None = None
    min_interval: Seconds | None = None
    concurrency: Count | None = None


class Price(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. An omitted rate defaults to `input` or `output`."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    audio_input: Dollars | None = None
    image_input: Dollars | None = None
    video_input: Dollars | None = None
    audio_output: Dollars | None = None
    image_output: Dollars | None = None
    video_output: Dollars | None = None
    # For each hour in an explicit cache. `None` selects Google's rate for the model.
    cache_storage: Dollars | None = None


@dataclass(frozen=True)
class BackendConfig:
    """The settings of one quota holder: a Google project or a server."""

    name: str
    kind: Kind = "gemini"
    base_url: str = GOOGLE_URL
    api_key: str = field(default="", repr=False)
    # Where the key came from, for messages.
    api_key_env: str = ""
    # By model pattern. For each limit, the first pattern that matches and sets it wins.
    limits: tuple[tuple[str, Limits], ...] = ()
    # Settings that are specific to `kind`. The backend validates them.
    options: dict[str, Any] = field(default_factory=dict)
    # Where it was defined, for messages.
    origin: str = "the environment"
    # By model pattern. The first that matches wins, and the vendor's list comes after them all.
    prices: tuple[tuple[str, Price], ...] = ()
    free: bool = False
    # For the models that neither `prices` nor the vendor's list has.
    default_price: Price | None = None
    # The name in `[backends.NAME]`, if that table defines one backend for each key or location.
    pool_name: str = ""
    # Only a Vertex AI backend has a `location`. In express mode it has no `project`.
    project: str = ""
    location: str = ""
    # A service account's key file. Without it or `api_key`, google-auth's defaults apply.
    credentials_json: str = field(default="", repr=False)
    # The prefixes of the Cloud Storage objects and retrieval sources that requests may name.
    allowed_resources: tuple[str, ...] = ()
    # The bridge creates explicit caches here by itself.
    has_context_cache: bool = False

    @property
    def traits(self) -> KindTraits:
        return KIND_TRAITS[self.kind]

    def get_traits(self, model: str) -> KindTraits:
        """Return the traits that apply to `model` on this backend."""
        traits = KIND_TRAITS[self.kind]
        is_claude = traits.serves_claude and model.startswith("claude-")
        return KIND_TRAITS["anthropic"] if is_claude else traits

    def get_limits(self, model: str) -> Limits:
        merged: dict[str, Any] = {}
        for pattern, limits in reversed(self.limits):
            if fnmatchcase(model, pattern):
                merged |= {k: v for k, v in msgspec.structs.asdict(limits).items() if v is not None}
        return Limits(**merged)


@dataclass(frozen=True)
class Route:
    """Each destination is a backend's name and a model, or "" to keep the requested model."""

    match: str
    to: tuple[tuple[str, str], ...]
    fallback: tuple[tuple[str, str], ...] = ()
    # The context size to tell clients, in tokens.
    context: int | None = None


@dataclass(frozen=True)
class Platform:
    """A hosting platform whose instances each have their own disk, and lose it on restart."""

    name: str
    # The time from its SIGTERM to its SIGKILL.
    kill_after_seconds: int

    @property
    def disk_warning(self) -> str:
        return f"On {self.name}, each instance has its own disk, which is wiped at every restart"


HEROKU = Platform("Heroku", 30)
# https://docs.cloud.google.com/run/docs/container-contract
CLOUD_RUN = Platform("Cloud Run", 10)


@dataclass(frozen=True)
class TracingConfig:
    """The OpenTelemetry SDK reads its other variables from the process's environment."""

    is_enabled: bool = False
    captures_content: bool = False
    # In the syntax of OTEL_EXPORTER_OTLP_HEADERS.
    headers: str = field(default="", repr=False)
    # Why tracing is off, although the variables request it.
    warning: str = ""


@dataclass(frozen=True)
class Settings:
    backends: tuple[BackendConfig, ...] = ()
    routes: tuple[Route, ...] = ()
    config_file: Path | None = None
    admin_key: str = field(default="", repr=False)
    state_dir: Path = field(default_factory=lambda: platformdirs.user_state_path("gemini-bridge"))
    redis_url: str = field(default="", repr=False)
    alert_url: str = field(default="", repr=False)
    # US dollars in a calendar month, for all keys together.
    monthly_budget: float | None = None
    oidc: OidcConfig | None = None
    tracing: TracingConfig = TracingConfig()
    platform: Platform | None = None
    max_wait: float = 120.0
    # Retry an overloaded upstream until `max_wait` elapses, instead of five times.
    retry_until_deadline: bool = True
    upstream_timeout: float = 600.0
    # No timeout was configured, so `upstream_timeout` grows with the output limit.
    scales_upstream_timeout: bool = True
    first_byte_seconds: float | None = None
    client_timeout: float = 60.0
    response_cache_bytes: int = 64 * 2**20
    workers: int = 2
    # The rest are for each worker.
    threads: int = 1024
    body_memory: int = 160 * 2**20

    def find_route(self, model: str) -> Route | None:
        """Return the first configured route that matches `model`."""
        return next((route for route in self.routes if fnmatchcase(model, route.match)), None)

    @property
    def gemini_backend_names(self) -> set[str]:
        return {backend.name for backend in self.backends if backend.traits.serves_gemini}

    @property
    def routed_backend_names(self) -> set[str]:
        return {name for route in self.routes for name, _ in route.to + route.fallback}

    @property
    def serves_claude(self) -> bool:
        """Whether a backend serves Claude without a configured route."""
        return any(backend.traits.serves_claude for backend in self.backends)

    @property
    def on_dyno(self) -> bool:
        return self.platform is HEROKU

    @property
    def max_requests(self) -> int:
        """The concurrent request limit, which reserves threads for health checks and rejections."""
        return max(self.threads - max(self.threads // 16, 2), 1)

    @property
    def max_waiting(self) -> int:
        return max(self.max_requests * 3 // 4, 1)

    @property
    def max_waiting_per_member(self) -> int:
        return max(self.max_requests // 2, 1)
