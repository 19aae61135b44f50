"""Members reach only the buckets and retrieval sources that the operator lists."""

import json

import pytest

from tests.support.bridge import MODEL
from tests.support.gemini import HELLO

CORPUS = "projects/team-project/locations/eu/ragCorpora/1"
STORE = "projects/team-project/locations/eu/collections/default_collection/dataStores/hr"
ALLOWED = f'allowed_resources = ["gs://shared/docs", "{CORPUS}"]'
GENERATE = f"/v1beta/models/{MODEL}:generateContent"


def build_content(uri):
    return {"role": "user", "parts": [{"fileData": {"fileUri": uri, "mimeType": "image/png"}}]}


def build_uri_requests(uri):
    """Return a path and a body for each position in which `uri` can stand."""
    content = build_content(uri)
    result = {"functionResponse": {"name": "read", "response": {}, "parts": content["parts"]}}
    snake_case = {"parts": {"file_data": {"file_uri": uri}}}
    chat_part = {"type": "image_url", "image_url": {"url": uri}}
    messages_part = {"type": "image", "source": {"type": "url", "url": uri}}
    responses_part = {"type": "input_image", "image_url": uri}
    return [
        (GENERATE, {"contents": [content]}),
        (GENERATE, {"contents": snake_case}),
        (GENERATE, {"contents": [{"role": "user", "parts": [result]}]}),
        (GENERATE, HELLO | {"system_instruction": content}),
        (GENERATE, HELLO | {"generationConfig": {"outputConfig": {"gcs_uri": uri}}}),
        (f"/v1beta/models/{MODEL}:countTokens", {"generateContentRequest": {"contents": content}}),
        ("/v1beta/models/gemini-embedding-2:embedContent", {"content": content}),
        ("/v1beta/cachedContents", {"model": MODEL, "contents": [content]}),
        ("/v1beta/interactions", {"model": MODEL, "input": [{"type": "image", "uri": uri}]}),
        (f"/v1/publishers/google/models/{MODEL}:generateContent", {"contents": [content]}),
        ("/v1beta1/cachedContents", {"model": MODEL, "contents": [content]}),
        ("/v1/images/edits", {"model": MODEL, "prompt": "Hi", "images": [{"image_url": uri}]}),
        (
            "/v1/responses",
            {"model": MODEL, "input": [{"role": "user", "content": [responses_part]}]},
        ),
        *(
            (
                path,
                {
                    "model": MODEL,
                    "max_tokens": 9,
                    "messages": [{"role": "user", "content": [part]}],
                },
            )
            for path, part in (("/v1/chat/completions", chat_part), ("/v1/messages", messages_part))
        ),
    ]


@pytest.fixture
def post(start_worker, vertex):
    worker = start_worker(vertex.build_config(extra_lines=ALLOWED), **vertex.environment)
    headers = {"x-goog-api-key": worker.add("laptop")}

    def post_body(body, path=GENERATE):
        data = body if isinstance(body, str) else json.dumps(body)
        return worker.request("POST", path, data=data, headers=headers)

    return post_body


def assert_rejected(response):
    assert response.status_code == 403 and "allowed_resources" in response.text, response.text


def test_a_uri_is_checked_wherever_it_stands(post, vertex):
    for path, body in build_uri_requests("gs://private/salaries.png"):
        assert_rejected(post(body, path))
    assert not vertex.received
    for count, (path, body) in enumerate(build_uri_requests("gs://shared/docs/a.png"), 1):
        post(body, path)
        assert len([each for each in vertex.received if b"gs://shared" in each.body]) >= count


def test_every_spelling_of_an_unlisted_object_is_rejected(post, vertex):
    for uri in (
        "gs://shared/docs-private/a.png",
        "gs://shared/docs/../private/a.png",
        "gs://shared/docs/%2e%2e/private/a.png",
        " GS://private/a.png",
        "https://storage.googleapis.com/private/a.png",
        "https://STORAGE.googleapis.com.:443/private/a.png",
        "https://private.storage.googleapis.com/shared/docs/a.png",
        "https://storage.googleapis.com\\@example.com/private/a.png",
        "https://storage.google\tapis.com/private/a.png",
        "https://storage.cloud.google.com/private/a.png",
        "https://www.googleapis.com/storage/v1/b/private/o/a.png",
    ):
        assert_rejected(post({"contents": [build_content(uri)]}))
    assert not vertex.received
    for uri in ("https://storage.googleapis.com/shared/docs/a.png", "https://example.com/a.png"):
        assert post({"contents": [build_content(uri)]}).status_code == 200


def test_every_key_of_a_uri_is_checked_in_every_spelling(post, vertex):
    for key in ("gcsUri", "uris", "outputUriPrefix", "source", "gcs_destination"):
        for uri in ("GS://private/a", "https://storage.googleapis.com/private/a"):
            assert_rejected(post(HELLO | {"generationConfig": {"outputConfig": {key: uri}}}))
    assert not vertex.received


def test_retrieval_needs_a_listed_source(post, vertex):
    def build_tool(*corpora):
        resources = [{"ragCorpus": corpus} for corpus in corpora]
        return {"retrieval": {"vertexRagStore": {"ragResources": resources}}}

    search = {"retrieval": {"vertex_ai_search": {"datastore": STORE}}}
    external = {"retrieval": {"externalApi": {"endpoint": "https://example.com"}}}
    for tool in (search, external, build_tool(CORPUS + "0"), build_tool(CORPUS, "2")):
        assert_rejected(post(HELLO | {"tools": [tool]}))
    body = json.dumps({"tools": [search], **HELLO})
    assert_rejected(post(body[:-1] + ', "tools": []}'))
    assert_rejected(post(body.replace("retrieval", r"\u0072etrieval")))
    interaction_tool = {"type": "retrieval", "vertex_ai_search_config": {"datastores": [STORE]}}
    interaction = {"model": MODEL, "input": "Hi", "tools": [interaction_tool]}
    assert_rejected(post(interaction, "/v1beta/interactions"))
    assert not vertex.received
    assert post(HELLO | {"tools": [build_tool(CORPUS)]}).status_code == 200


def test_a_duplicate_key_does_not_hide_a_reference_in_a_request_of_plain_text(post, vertex):
    output = '{"outputConfig": {"gcsUri": "gs://private/a"}}'
    turn = '{"role": "user", "parts": [{"gcsUri": "gs://private/a"}], "parts": [{"text": "Hi"}]}'
    assert_rejected(post(f'{{"contents": [{turn}]}}'))
    configs = f', "generationConfig": {output}, "generationConfig": {{}}}}'
    assert_rejected(post(json.dumps(HELLO)[:-1] + configs))
    interaction = {"model": MODEL, "input": "Hi", "tools": [{"type": "retrieval"}]}
    assert_rejected(post(interaction, "/v1beta/interactions"))
    assert not vertex.received


def test_text_and_tool_data_may_mention_anything(post, vertex):
    data = {"uri": "gs://private/a", "retrieval": {"engine": "x"}}
    call = {"functionCall": {"name": "read", "args": data}, "thoughtSignature": vertex.signature}
    contents = [
        {"role": "user", "parts": [{"text": "gs://private/a"}]},
        {"role": "model", "parts": [call]},
        {"role": "user", "parts": [{"functionResponse": {"name": "read", "response": data}}]},
    ]
    assert post({"contents": contents}).status_code == 200
