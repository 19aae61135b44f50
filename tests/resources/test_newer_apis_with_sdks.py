"""Interactions, File Search and batches with Google's own clients, through gunicorn."""

import io
import itertools
import json
import os
import subprocess
import threading

import psutil
import pytest
from google.genai import errors

from tests.support.bridge import (
    ADMIN_KEY,
    MODEL,
    ROOT,
    Bridge,
    require_node_modules,
    require_program,
    wait_until,
)
from tests.support.full_project import TOKENS, FullProject, encode_event
from tests.support.gemini import HELLO
from tests.support.javascript import run_javascript
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.filterwarnings("ignore")

LINES = "".join(json.dumps({"key": key, "request": HELLO}) + "\n" for key in "ab")
_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
BROKEN = [
    encode_event("interaction.created", interaction={"status": "in_progress"}),
    encode_event("step.delta", index=0, delta={"type": "text", "text": "Half"}),
    encode_event("error", error={"code": "api_error", "message": "It broke."}),
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Start one bridge, and provide each member's key and the project that stores its resources."""
    directory = tmp_path_factory.mktemp("world")
    with FullProject("upstream-key-east") as east, FullProject("upstream-key-west") as west:
        (directory / "bridge.toml").write_text(
            "".join(
                f'[backends.{name}]\nkind = "gemini"\napi_key_env = "{name.upper()}"\n'
                f'base_url = "{project.url}"\n'
                for name, project in (("east", east), ("west", west))
            )
        )
        env = {"EAST": east.key, "WEST": west.key, "BRIDGE_API_KEY": ADMIN_KEY}
        env |= {"BRIDGE_CONFIG": directory / "bridge.toml", "BRIDGE_STATE_DIR": directory / "state"}
        bridge = Bridge(directory, env | {"WEB_CONCURRENCY": 2})
        try:
            keys = [
                bridge.request(
                    "POST", "/admin/members", headers=_ADMIN, json={"name": name}
                ).json()["key"]
                for name in ("laptop", "nightly-job")
            ]
            wait_until(lambda: all(bridge.request("GET", "/v1/files", k).ok for k in keys * 10))
            yield bridge, list(zip(keys, ("east", "west"), (east, west), strict=True))
        finally:
            bridge.kill()


def iter_member_clients(world):
    """Yield each member's project-pinned client and default client, and the other member's."""
    bridge, members = world
    for (key, backend, project), (other, *_) in (members, members[::-1]):
        pinned_client = bridge.create_sdk_client(key, headers={"X-Bridge-Backend": backend})
        yield pinned_client, bridge.create_sdk_client(key), bridge.create_sdk_client(other), project


def test_interactions_in_python(servers):
    for pinned_client, own, other, project in iter_member_clients(servers):
        first = pinned_client.interactions.create(
            model=MODEL, input="Hi", system_instruction="Be brief."
        )
        chained = {"model": MODEL, "input": "Go on", "previous_interaction_id": first.id}
        events = list(own.interactions.create(**chained, stream=True))
        assert events[-1].interaction.id in project.interactions

        run, unneeded = (
            pinned_client.interactions.create(
                agent="deep-research-preview", input="Why?", background=True
            )
            for _ in range(2)
        )
        assert own.interactions.get(run.id).status == "in_progress"
        assert own.interactions.cancel(unneeded.id).status == "cancelled"
        resumed = own.interactions.get(run.id, stream=True, last_event_id="5")
        assert [each.event_id for each in resumed] == ["6", "7", "8"]

        for method in (other.interactions.get, other.interactions.delete):
            with pytest.raises(Exception, match="404"):
                method(run.id)
        with pytest.raises(Exception, match="404"):
            other.interactions.create(**chained)
        own.interactions.delete(run.id)
        assert run.id not in project.interactions

    project.script.append(FakeResponse(chunks=BROKEN))
    seen = []
    with pytest.raises(Exception, match=r"(?i)connection"):
        seen.extend(pinned_client.interactions.create(model=MODEL, input="Hi", stream=True))
    assert seen[-1].error.message == "It broke."


def test_file_search_in_python(servers):
    for pinned_client, own, other, project in iter_member_clients(servers):
        store, stores = pinned_client.file_search_stores.create().name, own.file_search_stores
        upload = {"file": io.BytesIO(b"notes"), "config": {"mime_type": "text/plain"}}
        added = stores.upload_to_file_search_store(file_search_store_name=store, **upload)
        file = pinned_client.files.upload(file=io.BytesIO(b"more"), config=upload["config"])
        imported = stores.import_file(file_search_store_name=store, file_name=file.name)
        assert own.operations.get(added).done and own.operations.get(imported).done
        first, _ = stores.documents.list(parent=store)
        stores.documents.delete(name=first.name)
        assert store in [each.name for each in stores.list()]
        assert store not in [each.name for each in other.file_search_stores.list()]

        config = {"tools": [{"file_search": {"file_search_store_names": [store]}}]}
        assert own.models.generate_content(model=MODEL, contents="Find", config=config).text
        with pytest.raises(errors.ClientError, match="403"):
            other.models.generate_content(model=MODEL, contents="Find", config=config)
        with pytest.raises(errors.ClientError, match="403"):
            other.file_search_stores.upload_to_file_search_store(
                file_search_store_name=store, **upload
            )
        stores.delete(name=store, config={"force": True})
        assert store not in project.resources


def test_batches_in_python(servers):
    for pinned_client, own, other, project in iter_member_clients(servers):
        file = pinned_client.files.upload(
            file=io.BytesIO(LINES.encode()), config={"mime_type": "jsonl"}
        )
        by_file = own.batches.create(model=MODEL, src=file.name).name
        inline = pinned_client.batches.create(model=MODEL, src=[{"contents": "Hi"}]).name
        texts = {"inlined_requests": {"contents": ["a", "b"]}}
        vectors = pinned_client.batches.create_embeddings(
            model="gemini-embedding-001", src=texts
        ).name
        own.batches.cancel(name=vectors)
        project.finish_jobs()

        assert [each.name for each in own.batches.list()][:3] == [vectors, inline, by_file]
        assert own.batches.get(name=vectors).state.name == "JOB_STATE_CANCELLED"
        assert own.batches.get(name=inline).dest.inlined_responses[0].response.text == "Done."
        results = own.batches.get(name=by_file).dest.file_name
        assert own.files.download(file=results) == project.contents[results]

        assert by_file not in [each.name for each in other.batches.list()]
        for method in (other.batches.get, other.batches.cancel, other.batches.delete):
            with pytest.raises(errors.ClientError, match="403"):
                method(name=by_file)
        with pytest.raises(errors.ClientError, match="403"):
            other.files.download(file=results)
        own.batches.delete(name=by_file)
        assert by_file not in project.resources


_JAVASCRIPT = """
  const [model, backend, otherKey, lines, saveAs] = args;
  const headers = {"X-Bridge-Backend": backend};
  const maker = new GoogleGenAI({apiKey, httpOptions: {baseUrl, headers}});
  const other = new GoogleGenAI({apiKey: otherKey, httpOptions: {baseUrl}});
  const all = async items => {
    const got = [];
    for await (const each of await items) got.push(each);
    return got;
  };
  const status = promise => promise.then(() => 200, error => error.status ?? error.name);
  const text = data => new Blob([data], {type: "text/plain"});

  const late = await status(all(maker.interactions.create({model, input: "Hi", stream: true})));
  const first = await maker.interactions.create({model, input: "Hi"});
  const chained = {model, input: "Go on", previous_interaction_id: first.id};
  const events = await all(ai.interactions.create({...chained, stream: true}));
  const run = await maker.interactions.create({model, input: "Why?", background: true});
  const cancelled = (await ai.interactions.cancel(run.id)).status;
  const resumed = await all(ai.interactions.get(first.id, {stream: true, last_event_id: "6"}));
  await ai.interactions.delete(run.id);

  const store = (await maker.fileSearchStores.create({})).name;
  await ai.fileSearchStores.uploadToFileSearchStore({fileSearchStoreName: store, file: text("a")});
  const input = await maker.files.upload({file: text(lines)});
  await ai.fileSearchStores.importFile({fileSearchStoreName: store, fileName: input.name});
  const documents = await all(ai.fileSearchStores.documents.list({parent: store}));
  const tools = [{fileSearch: {fileSearchStoreNames: [store]}}];
  const search = {model, contents: "Find", config: {tools}};

  const unwanted = await maker.batches.create({model, src: [{contents: "Hi"}]});
  await ai.batches.cancel({name: unwanted.name});
  const {name} = await ai.batches.create({model, src: input.name});
  await all(ai.interactions.get(first.id, {stream: true}));  // The project finishes its jobs.
  const results = (await ai.batches.get({name})).dest.fileName;
  await ai.files.download({file: results, downloadPath: saveAs});
  const got = {
    late, cancelled, results, ending: events.at(-1).event_type, resumed: resumed.length,
    documents: documents.length, found: (await ai.models.generateContent(search)).text,
    listed: (await all(ai.batches.list())).some(each => each.name === name),
    others: [
      await status(other.interactions.create(chained)),
      await status(other.interactions.get(first.id)),
      await status(other.models.generateContent(search)), await status(other.batches.get({name})),
      await status(other.files.download({file: results, downloadPath: saveAs + ".other"})),
    ],
  };
  await ai.batches.delete({name});
  await ai.fileSearchStores.delete({name: store, config: {force: true}});
  return got;
"""


@pytest.mark.system
@pytest.mark.parametrize("member", [0, 1])
def test_interactions_file_search_and_batches_in_javascript(servers, tmp_path, member):
    require_node_modules()  # Before scripting an upstream that the next test shares.
    bridge, members = servers
    (key, backend, project), other = members[member], members[1 - member][0]
    project.script.append(FakeResponse(chunks=BROKEN))
    saved = tmp_path / "results.jsonl"
    output = run_javascript(_JAVASCRIPT, bridge.url, key, MODEL, backend, other, LINES, saved)
    assert saved.read_bytes() == project.contents[output.pop("results")]
    assert output.pop("late") != 200
    assert output == {
        "cancelled": "cancelled",
        "ending": "interaction.completed",
        "resumed": 2,
        "documents": 2,
        "found": "Hello from Gemini.",
        "listed": True,
        "others": [404, 404, 403, 403, 403],
    }


_AGENT = """
import asyncio, sys
from google.adk.agents import Agent
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner

def temperature(city: str) -> dict:
    "The temperature in a city."
    return {"city": city, "celsius": 21}

model = Gemini(model=sys.argv[1], use_interactions_api=True)
runner = InMemoryRunner(Agent(name="weather", model=model, tools=[temperature]))
events = asyncio.run(runner.run_debug("How warm is Paris?", quiet=True))
print(events[-1].content.parts[-1].text)
"""


@pytest.mark.system
def test_adk_finishes_a_tool_loop(servers, tmp_path):
    python = require_program(str(ROOT / ".tools/adk/bin/python"))
    bridge, ((key, _, east), (_, _, west)) = servers
    before = len(east.received), len(west.received)
    env = {"PATH": os.environ["PATH"], "HOME": tmp_path, "OTEL_SDK_DISABLED": "true"}
    env |= {"GOOGLE_GEMINI_BASE_URL": bridge.url, "GEMINI_API_KEY": key}
    command = [python, "-c", _AGENT, MODEL]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert "Paris" in done.stdout and "21" in done.stdout, done.stderr
    _, second = east.received[before[0] :] or west.received[before[1] :]
    assert second.json["previous_interaction_id"]


def test_300_mb_of_results_are_counted_and_downloaded_in_constant_memory(servers, record_property):
    bridge, ((key, _, east), _) = servers
    sdk = bridge.create_sdk_client(key, headers={"X-Bridge-Backend": "east"})
    file = sdk.files.upload(file=io.BytesIO(LINES.encode()), config={"mime_type": "jsonl"})
    name = sdk.batches.create(model=MODEL, src=file.name).name
    east.finish_jobs()
    results = east.resources[name]["response"]["responsesFile"]
    answer = {"usageMetadata": {"promptTokenCount": TOKENS}, "text": "a" * 2**20}
    line = json.dumps({"response": answer}).encode() + b"\n"
    east.contents[results] = list(itertools.repeat(line, 300))

    workers, done = psutil.Process(bridge.process.pid).children(), threading.Event()
    sizes = [sum(worker.memory_info().rss for worker in workers)]

    def sample_memory():
        while not done.wait(0.005):
            sizes.append(sum(worker.memory_info().rss for worker in workers))

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        sdk.batches.get(name=name)
        reply = bridge.request("GET", f"/download/v1beta/{results}:download", key, stream=True)
        assert sum(map(len, reply.iter_content(2**20))) == 300 * len(line)
    finally:
        done.set()
    record_property("growth_mb", (max(sizes) - sizes[0]) / 2**20)
    assert max(sizes) - sizes[0] < 50 * 2**20
    assert f"={300 * TOKENS} " in bridge.log
