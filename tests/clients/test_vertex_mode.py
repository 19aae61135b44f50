"""Real clients in Vertex mode, against a Gemini API backend and an Anthropic one."""

from urllib.parse import unquote

import pytest
from anthropic import AnthropicVertex, BadRequestError
from google import genai
from google.genai import errors
from google.oauth2.credentials import Credentials

from tests.support.anthropic_api import FakeAnthropic
from tests.support.bridge import ADMIN_KEY, MODEL
from tests.support.claude_code import run_claude, simulate_claude_model
from tests.support.gemini import HELLO, build_response, encode_frame
from tests.support.gemini_cli import JOINED, run_cli, simulate_cli_model
from tests.support.project import FakeProject
from tests.support.upstream import FakeResponse
from tests.support.vendor import VENDOR_KEY

LOCATION = "projects/clients-project/locations/us-east5"
CLAUDE = "claude-haiku-4-5@20251001"
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def servers(start_shared_bridge):
    with FakeProject() as project, FakeAnthropic() as claude:
        config = f"""
            [backends.gemini]
            [backends.claude]
            kind = "anthropic"
            base_url = "{claude.url}"
            api_key_env = "CLAUDE_KEY"
            [[routes]]
            match = "claude-*"
            to = ["claude"]
            [[routes]]
            match = "text-embedding-005"
            to = ["gemini/gemini-embedding-001"]
        """
        bridge = start_shared_bridge(project, config, CLAUDE_KEY=VENDOR_KEY)
        keys = [
            bridge.request("POST", "/admin/members", json={"name": name}).json()["key"]
            for name in ("laptop", "other")
        ]
        yield bridge, project, claude, *keys


@pytest.fixture
def bridge(servers):
    return servers[0]


@pytest.fixture
def gemini(servers):
    return servers[1].reset()


@pytest.fixture
def claude(servers):
    return servers[2]


@pytest.fixture
def key(servers):
    return servers[3]


@pytest.fixture
def other_key(servers):
    return servers[4]


@pytest.fixture(params=["key", "token"])
def client(request, bridge, key):
    """With a key the SDK sends the short path, and with a token the one that has a project."""
    auth = {"api_key": key}
    if request.param == "token":
        auth = {"project": "clients-project", "location": "us-east5"}
        auth["credentials"] = Credentials(key)
    with genai.Client(vertexai=True, **auth, http_options={"base_url": bridge.url}) as client:
        yield client


@pytest.fixture
def anthropic_client(bridge, key):
    return AnthropicVertex(
        project_id="clients-project",
        region="us-east5",
        access_token=key,
        base_url=f"{bridge.url}/v1",
    )


def test_sdk_generates_on_any_backend(client, gemini, claude):
    assert client.models.generate_content(model=MODEL, contents="Hi").text == "Hello from Gemini."
    chunks = client.models.generate_content_stream(model=MODEL, contents="Hi")
    assert "".join(chunk.text for chunk in chunks) == "Hello from Gemini."
    assert client.models.generate_content(model="claude-haiku-4-5", contents="Hi").text
    assert claude.last["model"] == "claude-haiku-4-5"
    assert "clients-project" not in repr([vars(each) for each in gemini.received])


def test_sdk_reads_citations(client, gemini):
    reply = build_response([{"text": "Quoted."}])
    reply["candidates"][0]["citationMetadata"] = {"citationSources": [{"uri": "https://a.test"}]}
    gemini.script += [FakeResponse(reply), FakeResponse(chunks=[encode_frame(reply)])]
    for response in (
        client.models.generate_content(model=MODEL, contents="Hi"),
        *client.models.generate_content_stream(model=MODEL, contents="Hi"),
    ):
        assert response.candidates[0].citation_metadata.citations[0].uri == "https://a.test"


def test_count_includes_the_system_instruction(client, gemini):
    config = {"system_instruction": "Be brief."}
    assert client.models.count_tokens(model=MODEL, contents="Hi", config=config).total_tokens
    [(field, request)] = gemini.received[-1].json.items()
    assert (field, request["model"]) == ("generateContentRequest", f"models/{MODEL}")
    assert request["systemInstruction"]["parts"] == [{"text": "Be brief."}]


@pytest.mark.parametrize(
    ("model", "text_count"),
    [("gemini-embedding-001", 1), ("gemini-embedding-001", 3), ("text-embedding-005", 130)],
)
def test_sdk_embeds_with_each_method(client, gemini, model, text_count):
    texts = ["x" * length for length in range(1, text_count + 1)]
    config = {"task_type": "CLUSTERING", "output_dimensionality": 2, "auto_truncate": True}
    embeddings = client.models.embed_content(model=model, contents=texts, config=config).embeddings
    # The simulation's first value grows with the text's length.
    offsets = [each.values[0] - embeddings[0].values[0] for each in embeddings]
    assert offsets == list(range(text_count))
    body = gemini.received[-1].json
    assert {**body.get("requests", [body])[0], "content": None} == {
        "content": None,
        "model": "models/gemini-embedding-001",
        "taskType": "CLUSTERING",
        "outputDimensionality": 2,
    }


def test_sdk_lists_and_gets_models(client):
    names = [model.name for model in client.models.list(config={"page_size": 2})]
    assert f"publishers/google/models/{MODEL}" in names
    assert len(names) == len(set(names)) > 2
    assert client.models.get(model=MODEL).name == f"publishers/google/models/{MODEL}"


def test_cache_lifecycle_is_private_to_its_member(client, bridge, gemini, other_key):
    cache = client.caches.create(model=MODEL, config={"contents": "A long text.", "ttl": "60s"})
    short_name = cache.name.removeprefix(f"{LOCATION}/")
    assert cache.model.endswith(f"publishers/google/models/{MODEL}")
    client.models.generate_content(
        model=MODEL, contents="Hi", config={"cached_content": cache.name}
    )
    assert gemini.received[-1].json["cachedContent"] == short_name
    assert (
        client.caches.update(name=cache.name, config={"ttl": "900s"}).expire_time
        > cache.expire_time
    )
    assert client.caches.get(name=cache.name).name == cache.name
    assert [each.name for each in client.caches.list()] == [cache.name]

    path = f"/v1/{LOCATION}/publishers/google/models/{MODEL}:generateContent"
    body = HELLO | {"cachedContent": f"{LOCATION}/{short_name}"}
    assert bridge.request("POST", path, other_key, json=body).status_code == 403
    assert bridge.request("GET", f"/v1/{LOCATION}/{short_name}", other_key).status_code == 403
    client.caches.delete(name=cache.name)
    assert short_name not in gemini.resources


def test_tier_header_selects_the_tier(client, gemini):
    options = {"headers": {"X-Vertex-AI-LLM-Shared-Request-Type": "flex"}}
    client.models.generate_content(model=MODEL, contents="Hi", config={"http_options": options})
    assert gemini.received[-1].json["serviceTier"] == "flex"


def test_veo_is_rejected_by_name(client, gemini):
    with pytest.raises(errors.ClientError, match="does not serve Veo"):
        client.models.generate_videos(model="veo-3.1-generate-001", source={"prompt": "A cat"})
    assert not gemini.received


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("publishers/google/models/imagen-4.0:predict", {"instances": [{"prompt": "a"}]}, "Imagen"),
        ("publishers/google/models/text-embedding-005:predict", {"instances": []}, "1 to 250"),
        (f"publishers/google/models/{MODEL}:computeTokens", {}, "computeTokens"),
        (f"publishers/google/models/{MODEL}:batchEmbedContents", {"requests": [1]}, "requests"),
        (f"publishers/google/models/{MODEL}:embedContent", {"embedContentConfig": 1}, "Config"),
        (f"publishers/google/models/{MODEL}:generateContent", [], "Expected `object`"),
        (f"publishers/anthropic/models/{CLAUDE}:predict", {}, "does not serve"),
        (f"publishers/anthropic/models/{CLAUDE}:rawPredict", {"anthropic_beta": 1}, "betas"),
        ("publishers/anthropic/models/count-tokens:rawPredict", {"messages": MESSAGES}, "model"),
        ("publishers/meta/models/llama:generateContent", {}, "this publisher"),
        ("batchPredictionJobs", {}, "batch jobs"),
        ("ragCorpora/1:query", {}, "ragCorpora"),
    ],
)
def test_unserved_or_invalid_request_gets_a_400(bridge, gemini, path, body, message):
    path = f"/v1/{LOCATION}/{path}"
    response = bridge.request("POST", path, json=body)
    assert (response.status_code, gemini.received) == (400, [])
    assert message in response.json()["error"]["message"]
    assert bridge.request("POST", path, "unknown-key", json=body).status_code == 401


@pytest.mark.parametrize("model", [MODEL, CLAUDE])
def test_anthropic_sdk_generates_streams_and_counts(anthropic_client, claude, gemini, model):
    messages = anthropic_client.messages
    text = messages.create(model=model, max_tokens=2000, messages=MESSAGES).content[-1].text
    with messages.stream(model=model, max_tokens=2000, messages=MESSAGES) as stream:
        assert stream.get_final_text() == text
    assert messages.count_tokens(model=model, messages=MESSAGES).input_tokens > 0
    if model == CLAUDE:
        assert (claude.last["model"], gemini.received) == ("claude-haiku-4-5-20251001", [])
    with pytest.raises(BadRequestError, match="invalid_request_error"):
        messages.create(model=model, max_tokens=2000, messages=[])


def test_betas_in_the_header_and_the_body_reach_an_anthropic_backend(bridge, claude):
    path = f"/v1/{LOCATION}/publishers/anthropic/models/{CLAUDE}:rawPredict"
    body = {"max_tokens": 2000, "messages": MESSAGES}
    vertex_fields = {"anthropic_version": "vertex-2023-10-16", "anthropic_beta": ["second-beta"]}
    bridge.request(
        "POST", path, json=body | vertex_fields, headers={"anthropic-beta": "first-beta"}
    )
    assert claude.received[-1].headers["anthropic-beta"] == "first-beta,second-beta"
    assert claude.last == body | {"model": "claude-haiku-4-5-20251001"}


@pytest.mark.system
def test_gemini_cli_finishes_a_task(tmp_path, bridge, gemini, key):
    gemini.model = simulate_cli_model
    finished, written = run_cli(tmp_path, bridge.url, key=key, client="gemini-cli-vertex")
    assert written == JOINED, finished.stderr
    assert "route=/v1beta1/publishers/google/models/gemini-" in bridge.log


@pytest.mark.system
def test_claude_code_finishes_a_task(tmp_path, bridge, gemini, key):
    gemini.model = simulate_claude_model
    report, written = run_claude(tmp_path, bridge.url, key=key, client="claude-code-vertex")
    assert written == JOINED, report
    assert "route=/v1/projects/bridge/locations/global/publishers/anthropic/" in bridge.log


def test_vertex_backend_uses_its_own_project_and_location(start_bridge, vertex):
    route = '[[routes]]\nmatch = "claude-*"\nto = "vertex"'
    bridge = start_bridge(vertex.build_config(extra_lines=route), **vertex.environment)
    names = {"project": "clients-project", "location": "us-east5"}
    options = {"credentials": Credentials(ADMIN_KEY), "http_options": {"base_url": bridge.url}}
    with genai.Client(vertexai=True, **names, **options) as client:
        cache = client.caches.create(model=MODEL, config={"contents": "A long text."})
        config = {"cached_content": cache.name}
        assert client.models.generate_content(model=MODEL, contents="Hi", config=config).text
        config = {"system_instruction": "Be brief."}
        assert client.models.count_tokens(model=MODEL, contents="Hi", config=config).total_tokens
        for model in ("gemini-embedding-001", "gemini-embedding-2", "text-embedding-005"):
            assert client.models.embed_content(model=model, contents="Hi").embeddings[0].values
        assert f"publishers/google/models/{MODEL}" in [each.name for each in client.models.list()]
        reply = build_response([{"text": "Quoted."}])
        reply["candidates"][0]["citationMetadata"] = {"citations": [{"uri": "https://a.test"}]}
        vertex.script.append(FakeResponse(reply))
        [candidate] = client.models.generate_content(model=MODEL, contents="Hi").candidates
        assert candidate.citation_metadata.citations[0].uri == "https://a.test"
    path = f"/v1/{LOCATION}/publishers/anthropic/models/{CLAUDE}:rawPredict"
    body = {"anthropic_version": "vertex-2023-10-16", "max_tokens": 2000, "messages": MESSAGES}
    assert bridge.request("POST", path, json=body).status_code == 200
    assert unquote(vertex.received[-1].path).split("/")[-1].startswith(f"{CLAUDE}:")
    sent = repr([vars(each) for each in vertex.received])
    assert not (vertex.rejections or "clients-project" in sent or "us-east5" in sent)
