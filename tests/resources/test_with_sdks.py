"""Google's own SDKs, through gunicorn."""

import io
import random
import threading

import psutil
import pytest
import requests
from google.genai import errors

from tests.support.bridge import ADMIN_KEY, MODEL, wait_until
from tests.support.gemini import build_error
from tests.support.javascript import run_javascript
from tests.support.project import (
    GRANULARITY,
    build_chunk_headers,
    build_start_headers,
    compute_sha256,
)

MB = 2**20
TWO_CHUNKS = random.Random(1).randbytes(GRANULARITY + 1000)
TEXT = {"mime_type": "text/plain"}
EMBEDDER = "gemini-embedding-001"


def test_two_members_files_and_caches_are_isolated_in_two_projects(
    start_bridge, two_projects, east, west
):
    bridge = start_bridge(**two_projects, WEB_CONCURRENCY=2)
    members = []
    for name, backend, project in (("laptop", "east", east), ("nightly-job", "west", west)):
        key = bridge.run_command("keys", "add", name).stdout.strip()
        wait_until(lambda key=key: bridge.request("GET", "/v1/files", key).ok)
        sdk = bridge.create_sdk_client(key, headers={"X-Bridge-Backend": backend})
        file = sdk.files.upload(file=io.BytesIO(TWO_CHUNKS), config=TEXT | {"display_name": "é"})
        assert (file.sha256_hash, file.display_name) == (compute_sha256(TWO_CHUNKS), "é")
        sdk = bridge.create_sdk_client(key)
        cache = sdk.caches.create(model=MODEL, config={"contents": [file], "ttl": "60s"})
        assert list(project.resources) == [file.name, cache.name]
        members.append((sdk, file, cache, project))

    for (sdk, file, cache, project), (_, others_file, others_cache, _) in (members, members[::-1]):
        assert list(sdk.files.list()) == [sdk.files.get(name=file.name)] == [file]
        assert list(sdk.caches.list()) == [sdk.caches.get(name=cache.name)] == [cache]
        renewed = sdk.caches.update(name=cache.name, config={"ttl": "7200s"})
        assert renewed.expire_time > cache.expire_time
        assert sdk.models.generate_content(model=MODEL, contents=[file, "Sum it up."]).text
        cached = {"cached_content": cache.name}
        assert list(sdk.models.generate_content_stream(model=MODEL, contents="Go", config=cached))
        assert len(project.billed) == 2

        before = len(east.received + west.received)
        foreign = {
            "model": MODEL,
            "contents": "Go",
            "config": {"cached_content": others_cache.name},
        }
        for method, arguments in (
            (sdk.files.get, {"name": others_file.name}),
            (sdk.files.delete, {"name": others_file.name}),
            (sdk.caches.get, {"name": others_cache.name}),
            (sdk.caches.update, {"name": others_cache.name, "config": {"ttl": "1s"}}),
            (sdk.caches.delete, {"name": others_cache.name}),
            (sdk.caches.create, {"model": MODEL, "config": {"contents": [others_file]}}),
            (sdk.models.generate_content, {"model": MODEL, "contents": [others_file]}),
            (sdk.models.count_tokens, {"model": MODEL, "contents": [others_file]}),
            (sdk.models.embed_content, {"model": EMBEDDER, "contents": [others_file]}),
            (sdk.models.generate_content, foreign),
        ):
            with pytest.raises(errors.ClientError, match="403 PERMISSION_DENIED"):
                method(**arguments)
        assert len(east.received + west.received) == before

    for sdk, file, cache, project in members:
        sdk.files.delete(name=file.name)
        sdk.caches.delete(name=cache.name)
        assert not project.resources
        assert not list(sdk.files.list()) + list(sdk.caches.list())


@pytest.mark.system
def test_the_javascript_sdk_uploads_caches_embeds_and_deletes(bridge, gemini, tmp_path):
    (tmp_path / "notes.txt").write_bytes(TWO_CHUNKS)
    script = """
      const [path, model, embedder] = args;
      const names = async pager => {
        const found = [];
        for await (const each of await pager) found.push(each.name);
        return found;
      };
      const file = await ai.files.upload({file: path});
      const blob = await ai.files.upload({file: new Blob(["hi"], {type: "text/plain"})});
      const contents = [createPartFromUri(file.uri, file.mimeType), "Sum it up."];
      const cache = await ai.caches.create({model, config: {contents}});
      const renewed = await ai.caches.update({name: cache.name, config: {ttl: "9000s"}});
      const config = {cachedContent: (await ai.caches.get({name: cache.name})).name};
      const result = {
        file: await ai.files.get({name: file.name}), blob, cache, renewed,
        files: await names(ai.files.list({config: {pageSize: 1}})),
        caches: await names(ai.caches.list()),
        text: (await ai.models.generateContent({model, contents, config})).text,
        vectors: (await ai.models.embedContent({model: embedder, contents: ["a"]})).embeddings,
      };
      await ai.files.delete({name: file.name});
      await ai.caches.delete({name: cache.name});
      return result;
    """
    output = run_javascript(script, bridge.url, ADMIN_KEY, tmp_path / "notes.txt", MODEL, EMBEDDER)
    assert output["file"]["sha256Hash"] == compute_sha256(TWO_CHUNKS)
    assert output["files"] == [output["blob"]["name"], output["file"]["name"]]
    assert output["caches"] == [output["cache"]["name"]]
    assert output["renewed"]["expireTime"] > output["cache"]["expireTime"]
    assert output["text"] == "Hello from Gemini."
    assert len(output["vectors"]) == 1
    assert list(gemini.resources) == [output["blob"]["name"]]


@pytest.mark.system
def test_a_500_mb_upload_grows_the_worker_by_under_50_mb(bridge, tmp_path, record_property):
    (worker,) = psutil.Process(bridge.process.pid).children()
    sizes, done = [worker.memory_info().rss], threading.Event()

    def sample_memory():
        while not done.wait(0.005):
            sizes.append(worker.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        with (tmp_path / "large").open("w+b") as large:
            large.truncate(500 * MB)
            sdk = bridge.create_sdk_client()
            assert sdk.files.upload(file=large, config=TEXT).size_bytes == 500 * MB
            # The SDK sends 8 MB at a time. curl sends a whole file in one request.
            large.truncate(120 * MB)
            large.seek(0)
            started = bridge.request(
                "POST", "/upload/v1/files", headers=build_start_headers(120 * MB)
            )
            url = started.headers["X-Goog-Upload-URL"]
            assert requests.post(url, large, headers=build_chunk_headers(), timeout=60).ok
    finally:
        done.set()
    record_property("growth_mb", (max(sizes) - sizes[0]) / MB)
    assert len(sizes) > 1
    assert max(sizes) - sizes[0] < 50 * MB


def test_the_sdk_sends_a_chunk_again_after_googles_503(bridge, gemini):
    gemini.script.extend([gemini.build_default_response, build_error(503)])
    sdk = bridge.create_sdk_client()
    assert sdk.files.upload(file=io.BytesIO(b"hi"), config=TEXT).sha256_hash == compute_sha256(
        b"hi"
    )


def test_embeddings_change_project_but_never_model(start_bridge, two_projects, east, west):
    two_projects["config"] += """
        [[routes]]
        match = "gemini-embedding-*"
        to = ["east"]
        fallback = ["west/gemini-embedding-2", "west"]
    """
    sdk = start_bridge(**two_projects, BRIDGE_MAX_WAIT=0).create_sdk_client()

    def get_embeddings():
        reply = sdk.models.embed_content(model=EMBEDDER, contents=["a", "bbb"])
        return [each.values for each in reply.embeddings]

    first, second = vectors = get_embeddings()
    assert second[0] - first[0] == 2
    assert not west.received

    east.script.extend([build_error(503)] * 10)
    assert get_embeddings() == vectors
    west.script.append(build_error(503))
    with pytest.raises(errors.ServerError):
        get_embeddings()
    paths = {request.path for request in east.received + west.received}
    assert paths == {f"/v1/models/{EMBEDDER}:batchEmbedContents"}


@pytest.mark.filterwarnings("ignore")
def test_the_sdks_other_features_are_rejected_and_not_sent_again(bridge, gemini):
    sdk = bridge.create_sdk_client()
    attempts = (
        lambda: sdk.models.get(model="tunedModels/mine"),
        sdk.agents.list,
        sdk.webhooks.list,
    )
    for attempt in attempts:
        with pytest.raises(Exception, match=r"400.*does not serve"):
            attempt()
    wait_until(lambda: bridge.log.count("ROUTE_NOT_SERVED") == len(attempts))
    assert not gemini.received
