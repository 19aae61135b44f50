"""Both of Google's SDKs in a Live session, through the shipped nginx site and TLS."""

import asyncio
import ssl

import pytest
from google import genai

from tests.support.bridge import wait_until
from tests.support.javascript import run_javascript
from tests.support.live import LIVE_MODEL
from tests.support.nginx import Nginx

pytestmark = pytest.mark.system

_JAVASCRIPT_SESSION = """
const messages = [];
let onTurnComplete, onclose;
const closed = new Promise(resolve => onclose = resolve);
const onmessage = message => {
  messages.push(message);
  if (message.serverContent?.turnComplete) onTurnComplete();
};
const session = await ai.live.connect({model: args[0], callbacks: {onmessage, onclose}});
const takeTurn = send => new Promise(resolve => { onTurnComplete = resolve; send(); });
await takeTurn(() => session.sendClientContent({turns: "Hello"}));
await takeTurn(() => {
  session.sendRealtimeInput({audio: {data: "AAAA", mimeType: "audio/pcm;rate=16000"}});
  session.sendRealtimeInput({audioStreamEnd: true});
});
session.close();
await closed;
return messages.flatMap(each => each.usageMetadata?.responseTokenCount ?? []);
"""


@pytest.fixture(params=["", "/gemini"])
def nginx(request, tmp_path, bridge):
    proxy = Nginx(tmp_path, bridge.url, prefix=request.param)
    yield proxy
    proxy.stop()


def run_python_session(nginx, key):
    """Take a text turn and an audio turn, and return the messages of both."""
    tls_options = {"ssl": ssl.create_default_context(cafile=nginx.authority)}
    options = {"base_url": nginx.url, "async_client_args": tls_options}
    client = genai.Client(api_key=key, http_options=options)

    async def take_turns():
        config = {"response_modalities": ["AUDIO"], "session_resumption": {}}
        async with client.aio.live.connect(model=LIVE_MODEL, config=config) as session:
            await session.send_client_content(turns={"parts": [{"text": "Hello"}]})
            messages = [message async for message in session.receive()]
            await session.send_context_update(system_instruction="Be brief.", tools=[])
            audio = {"data": bytes(3200), "mime_type": "audio/pcm;rate=16000"}
            await session.send_realtime_input(audio=audio)
            await session.send_realtime_input(audio_stream_end=True)
            return messages + [message async for message in session.receive()]

    return asyncio.run(asyncio.wait_for(take_turns(), 30))


def test_both_sdks_complete_a_session(bridge, nginx, add_member):
    member = add_member(monthly_budget=16)
    messages = run_python_session(nginx, member.key)
    assert [len(message.data) for message in messages if message.data] == [48_000, 48_000]

    tls_options = {"NODE_EXTRA_CA_CERTS": nginx.authority}
    token_counts = run_javascript(
        _JAVASCRIPT_SESSION, nginx.url, member.key, LIVE_MODEL, **tls_options
    )
    assert token_counts == [200, 200]
    assert member.wait_for_usage(4)["input_tokens"] == 4000

    with pytest.raises(genai.errors.APIError, match=r"1011.* of its monthly budget"):
        run_python_session(nginx, member.key)
    with pytest.raises(genai.errors.APIError, match=r"1008.* does not know this key"):
        run_python_session(nginx, "gb-unknown")
    wait_until(lambda: nginx.logs.count('BidiGenerateContent" 101') == 4)
    assert member.key not in nginx.logs + bridge.log
