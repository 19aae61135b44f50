"""The bridge's assumptions about Google's API. The report prints each check's docstring."""

import base64
import io
import json
import re
from dataclasses import dataclass

import anthropic
import openai
import requests

from gemini_bridge.core.errors import KEY_REJECTED, SignatureRejected
from gemini_bridge.formats.gemini.errors import classify_error, parse_error
from gemini_bridge.formats.gemini.signatures import PLACEHOLDER
from tests.live.meter import MAX_PER_CHECK, MeteringProxy
from tests.support.bridge import ADMIN_KEY, Bridge, wait_until

PASSWORD = "marmalade"
PROMPT = "Look up the password of the vault 'north' with the tool, then tell me the password."
SCHEMA = {"type": "object", "properties": {"vault": {"type": "string"}}, "required": ["vault"]}
TOOL = {"name": "password", "description": "The password of a vault."}
# Includes thinking tokens.
MAX_TOKENS = 2000
CONFIG = {"max_output_tokens": MAX_TOKENS, "automatic_function_calling": {"disable": True}}

ASSUMPTIONS = []


def register_assumption(check):
    ASSUMPTIONS.append(check)
    return check


class FeatureUnavailable(Exception):
    """The key's tier lacks the feature."""


@dataclass
class LiveContext:
    """A bridge behind the real SDKs, with retries off, whose upstream is the metering proxy."""

    bridge: Bridge
    meter: MeteringProxy
    model: str
    embedding_model: str
    claude_model: str | None = None

    def __post_init__(self):
        options = {"api_key": ADMIN_KEY, "max_retries": 0, "timeout": 300}
        self.google = self.bridge.create_sdk_client()
        self.openai = openai.OpenAI(base_url=f"{self.bridge.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.bridge.url, **options)

    def generate(self, contents, **config):
        return self.google.models.generate_content(
            model=self.model, contents=contents, config=CONFIG | config
        )


def _extract_signatures(body):
    """Return the decoded signatures in `body`: the SDKs mix standard and URL-safe base64."""
    matches = re.findall(rb'"thought_?[sS]ignature":\s*("[^"]+")', body)
    return {base64.urlsafe_b64decode(json.loads(each) + "==") for each in matches}


def _check_loop(live, text):
    first, *_, last = [each for each in live.meter.exchanges if each.status == 200]
    signatures = _extract_signatures(first.reply)
    assert signatures, "Google's tool call had no thought signature."
    assert signatures & _extract_signatures(last.request), (
        "The signature did not go back to Google."
    )
    assert PASSWORD in (text or "").lower(), f"The answer ignored the tool's result: {text!r}"


def _send_tool_result(live, signature):
    call = {"functionCall": {"name": TOOL["name"], "args": {"vault": "north"}}}
    result = {"functionResponse": {"name": TOOL["name"], "response": {"output": PASSWORD}}}
    body = {
        "contents": [
            {"role": "user", "parts": [{"text": PROMPT}]},
            {"role": "model", "parts": [call | {"thoughtSignature": signature}]},
            {"role": "user", "parts": [result]},
        ],
        "tools": [{"functionDeclarations": [TOOL | {"parametersJsonSchema": SCHEMA}]}],
        "generationConfig": {"maxOutputTokens": MAX_TOKENS},
    }
    return live.bridge.generate(body, live.model, timeout=300)


@register_assumption
def check_stream(live):
    """A stream is server-sent events that end with a finish reason and the usage."""
    chunks = list(
        live.google.models.generate_content_stream(
            model=live.model, contents="Count from 1 to 20.", config=CONFIG
        )
    )
    assert any(chunk.text for chunk in chunks), "The stream had no text."
    usage = chunks[-1].usage_metadata
    assert usage and usage.prompt_token_count, "Its last frame had no count of input tokens."


@register_assumption
def check_gemini_tools(live):
    """A signed tool loop finishes through Gemini's own API."""
    tools = [{"function_declarations": [TOOL | {"parameters_json_schema": SCHEMA}]}]
    forced = {"function_calling_config": {"mode": "ANY"}}
    first = live.generate(PROMPT, tools=tools, tool_config=forced)
    results = [
        {"function_response": {"id": call.id, "name": call.name, "response": {"output": PASSWORD}}}
        for call in first.function_calls
    ]
    history = [PROMPT, first.candidates[0].content, {"role": "user", "parts": results}]
    _check_loop(live, live.generate(history, tools=tools).text)


@register_assumption
def check_chat_tools(live):
    """A signed tool loop finishes through /v1/chat/completions."""
    messages = [{"role": "user", "content": PROMPT}]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]

    def send_request(**options):
        reply = live.openai.chat.completions.create(
            model=live.model, messages=messages, tools=tools, max_tokens=MAX_TOKENS, **options
        )
        return reply.choices[0].message

    messages.append(first := send_request(tool_choice="required"))
    messages += [
        {"role": "tool", "tool_call_id": c.id, "content": PASSWORD} for c in first.tool_calls
    ]
    _check_loop(live, send_request().content)


@register_assumption
def check_messages_tools(live):
    """A signed tool loop finishes through /v1/messages."""
    messages = [{"role": "user", "content": PROMPT}]
    tools = [TOOL | {"input_schema": SCHEMA}]

    def send_request(**options):
        return live.anthropic.messages.create(
            model=live.model, messages=messages, tools=tools, max_tokens=MAX_TOKENS, **options
        ).content

    first = send_request(tool_choice={"type": "any"})
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": PASSWORD}
        for block in first
        if block.type == "tool_use"
    ]
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": results}]
    _check_loop(live, "".join(block.text for block in send_request() if block.type == "text"))


@register_assumption
def check_responses_tools(live):
    """A signed tool loop finishes through /v1/responses."""
    items = [{"role": "user", "content": PROMPT}]
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]

    def send_request(**options):
        return live.openai.responses.create(
            model=live.model, input=items, tools=tools, max_output_tokens=MAX_TOKENS, **options
        )

    first = send_request(tool_choice="required").output
    items += first + [
        {"type": "function_call_output", "call_id": item.call_id, "output": PASSWORD}
        for item in first
        if item.type == "function_call"
    ]
    _check_loop(live, send_request().output_text)


@register_assumption
def check_placeholder(live):
    """The placeholder is accepted for a missing thought signature."""
    reply = _send_tool_result(live, PLACEHOLDER)
    assert reply.ok, "The placeholder was rejected."


@register_assumption
def check_wrong_signature(live):
    """A wrong signature is accepted, or rejected with a message that the bridge recognises."""
    reply = _send_tool_result(live, base64.b64encode(b"made somewhere else").decode())
    if not reply.ok:
        rejection = classify_error(parse_error(reply.status_code, reply.json()["error"]))
        assert isinstance(rejection, SignatureRejected), "The bridge would not try the placeholder."


@register_assumption
def check_file_upload(live):
    """A file can be uploaded, named in a prompt and deleted."""
    content = io.BytesIO(f"The password is {PASSWORD}.".encode())
    uploaded = live.google.files.upload(file=content, config={"mime_type": "text/plain"})
    try:
        text = live.generate([uploaded, "What is the password in this file?"]).text
    finally:
        live.google.files.delete(name=uploaded.name)
    assert PASSWORD in (text or "").lower(), f"The answer ignored the file: {text!r}"


@register_assumption
def check_cache(live):
    """A cache can be created, used and deleted, and the prompt's token count includes it."""
    # Google caches nothing under 4,096 tokens for some models.
    notes = " ".join(f"Vault {number} is shut." for number in range(700))
    live.meter.allow_requests(1)  # The bridge would retry the 429 of a tier that has no caches.
    try:
        created = live.google.caches.create(
            model=live.model, config={"contents": notes, "ttl": "180s"}
        )
    except Exception:
        if any(each.status == 429 and b"FreeTier" in each.reply for each in live.meter.exchanges):
            raise FeatureUnavailable("The free tier has no caches for this model.") from None
        raise
    live.meter.allow_requests(MAX_PER_CHECK)
    try:
        usage = live.generate("Is vault 7 shut?", cached_content=created.name).usage_metadata
    finally:
        live.google.caches.delete(name=created.name)
    cached, prompt = usage.cached_content_token_count or 0, usage.prompt_token_count
    assert 0 < cached <= prompt, f"It reported {cached} cached tokens in a prompt of {prompt}."


@register_assumption
def check_automatic_cache(live):
    """A tool loop continues from a cache that the bridge created, and the model sees all of it."""
    notes = " ".join(f"Vault {number} is shut." for number in range(700))
    request = {
        "systemInstruction": {"parts": [{"text": notes}]},
        "tools": [{"functionDeclarations": [TOOL | {"parametersJsonSchema": SCHEMA}]}],
        "generationConfig": {"maxOutputTokens": MAX_TOKENS},
    }
    contents = [{"role": "user", "parts": [{"text": PROMPT}]}]

    def send_tool_result(output):
        call = {"functionCall": {"name": TOOL["name"], "args": {"vault": "north"}}}
        result = {"functionResponse": {"name": TOOL["name"], "response": {"output": output}}}
        contents.append({"role": "model", "parts": [call | {"thoughtSignature": PLACEHOLDER}]})
        contents.append({"role": "user", "parts": [result]})
        reply = live.bridge.generate(request | {"contents": contents}, live.model, timeout=300)
        assert reply.ok, f"The bridge answered {reply.status_code}."
        return reply.json()

    replies = [send_tool_result("Busy. Try again.") for _ in range(3)]
    if any(each["usageMetadata"].get("cachedContentTokenCount") for each in replies):
        raise FeatureUnavailable("Implicit caching served the prompt, so no cache was needed.")
    # The bridge logs a creation after it has ended.
    wait_until(lambda: "automatic" in live.bridge.request("GET", "/admin/calls").text, 70)
    creation = live.meter.exchanges[-1]
    if creation.status == 429 and b"FreeTier" in creation.reply:
        raise FeatureUnavailable("The free tier has no caches for this model.")
    assert creation.status == 200, "The cache was not created."
    name = json.loads(creation.reply)["name"]
    try:
        live.bridge.wait_until_stored(name.rpartition("/")[2])
        reply = send_tool_result(PASSWORD)
        last_request = live.meter.exchanges[-1].request
    finally:
        version = "v1beta1" if name.startswith("projects/") else "v1beta"
        requests.delete(f"{live.meter.url}/{version}/{name}", timeout=90)
    assert b'"cachedContent"' in last_request, "The request with the cache was rejected."
    assert PASSWORD in json.dumps(reply).lower(), "The answer ignored the tool's result."
    full, cached = (each["usageMetadata"]["promptTokenCount"] for each in (replies[-1], reply))
    assert cached > full, f"The prompt had {cached} tokens, and {full} before it was cached."


@register_assumption
def check_embeddings(live):
    """A batch of texts gives one vector for each."""
    reply = live.openai.embeddings.create(model=live.embedding_model, input=["Mars", "Two moons"])
    one, other = (each.embedding for each in reply.data)
    assert len(one) == len(other) > 0 and one != other, "The vectors are empty or the same."


@register_assumption
def check_interaction(live):
    """An interaction completes, with its text and its usage."""
    body = {"model": live.model, "input": "Name a prime.", "store": False}
    reply = live.bridge.request("POST", "/v1beta/interactions", json=body, timeout=300)
    assert reply.ok, f"The bridge answered {reply.status_code}."
    created = reply.json()
    assert created.get("status") == "completed", f"Its status is {created.get('status')!r}."
    assert any(step["type"] == "model_output" for step in created.get("steps", ())), (
        "It has no output."
    )
    assert created.get("usage", {}).get("total_input_tokens"), "It has no `total_input_tokens`."


# Must run last, because the bridge suspends a backend whose key is rejected.
@register_assumption
def check_bad_key(live):
    """An invalid key is rejected with a message that the bridge recognises."""
    live.meter.key = "not-a-real-key"
    reply = live.bridge.generate(model=live.model, timeout=300)
    assert KEY_REJECTED in reply.text, f"The bridge answered {reply.status_code}."


def check_token_count(live):
    """A prompt with no role and with a system instruction is counted."""
    content = {"parts": [{"text": PROMPT}]}
    body = {"generateContentRequest": {"contents": [content], "systemInstruction": content}}
    reply = live.bridge.generate(body, live.model, "countTokens")
    assert reply.json().get("totalTokens"), f"The bridge answered {reply.status_code}."


def check_model_list(live):
    """The list of publisher models has Gemini's."""
    names = [model.name for model in live.google.models.list()]
    assert any("gemini" in name for name in names), f"It has {len(names)} other models."


def check_traffic_type(live):
    """A reply names the tier that served it."""
    usage = live.bridge.generate(model=live.model, timeout=300).json().get("usageMetadata", {})
    assert usage.get("trafficType"), "It has no `trafficType`."


def check_claude(live):
    """Claude streams an answer and counts a prompt."""
    if not live.claude_model:
        raise FeatureUnavailable("Pass --claude-model to check it.")
    request = {"model": live.claude_model, "messages": [{"role": "user", "content": "Say OK."}]}
    with live.anthropic.messages.stream(**request, max_tokens=MAX_TOKENS) as stream:
        assert stream.get_final_text(), "The stream had no text."
    assert live.anthropic.messages.count_tokens(**request).input_tokens, "The count is zero."


VERTEX_ASSUMPTIONS = [
    *(check for check in ASSUMPTIONS if check not in (check_file_upload, check_bad_key)),
    *(check_token_count, check_model_list, check_traffic_type, check_claude, check_bad_key),
]
