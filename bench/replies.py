"""The same model reply, encoded in each vendor's format."""

import json

FRAME_COUNT = 50
LAST_WORD = "finis"
_INTERACTION_ID = "v1_bench000000000000"
VECTOR = [round(n % 97 / 1000 - 0.048, 8) for n in range(768)]


def build_text_chunks(tag=""):
    """Return the reply's text, one chunk per frame. `tag` identifies the request."""
    return [f"Call{tag}: ", *(f"word {n} of it, " for n in range(FRAME_COUNT - 2)), LAST_WORD]


def _encode_frame(document, event_name=None, end="\n\n"):
    name = f"event: {event_name}\n" if event_name else ""
    return f"{name}data: {json.dumps(document)}{end}".encode()


def _encode_typed_event(kind, **fields):
    return _encode_frame({"type": kind, **fields}, kind)


def encode_gemini(chunks, streamed):
    def build_response(text, is_last):
        candidate = {"content": {"parts": [{"text": text}], "role": "model"}, "index": 0}
        usage = {"promptTokenCount": 12, "totalTokenCount": 12}
        if is_last:
            candidate["finishReason"] = "STOP"
            usage |= {"candidatesTokenCount": 200, "totalTokenCount": 212}
        metadata = {"modelVersion": "gemini-3.5-flash", "responseId": "bench-response-0001"}
        return {"candidates": [candidate], "usageMetadata": usage, **metadata}

    if not streamed:
        return [json.dumps(build_response("".join(chunks), True)).encode()]
    return [
        _encode_frame(build_response(p, n == len(chunks)), end="\r\n\r\n")
        for n, p in enumerate(chunks, 1)
    ]


def encode_openai(chunks, streamed):
    metadata = {"id": "chatcmpl-bench", "created": 1_800_000_000, "model": "local-model"}
    usage = {"prompt_tokens": 12, "completion_tokens": 200, "total_tokens": 212}
    if not streamed:
        message = {"role": "assistant", "content": "".join(chunks)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        document = metadata | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return [json.dumps(document).encode()]
    metadata["object"] = "chat.completion.chunk"

    def encode_chunk(delta, finish_reason=None):
        return _encode_frame(
            metadata | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
        )

    frames = [encode_chunk({"role": "assistant", "content": chunks[0]})]
    frames += [encode_chunk({"content": text}) for text in chunks[1:]]
    frames[-1] += encode_chunk({}, "stop") + _encode_frame(
        metadata | {"choices": [], "usage": usage}
    )
    frames[-1] += b"data: [DONE]\n\n"
    return frames


def encode_anthropic(chunks, streamed):
    usage = {"input_tokens": 12, "output_tokens": 200}
    message = {"id": "msg_bench", "type": "message", "role": "assistant", "usage": usage}
    message |= {"model": "claude-sonnet-4-5", "content": [], "stop_reason": None}
    if not streamed:
        content = [{"type": "text", "text": "".join(chunks)}]
        return [json.dumps(message | {"content": content, "stop_reason": "end_turn"}).encode()]

    frames = [
        _encode_typed_event(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": text}
        )
        for text in chunks
    ]
    start_event = _encode_typed_event(
        "content_block_start", index=0, content_block={"type": "text", "text": ""}
    )
    frames[0] = _encode_typed_event("message_start", message=message) + start_event + frames[0]
    frames[-1] += _encode_typed_event("content_block_stop", index=0)
    frames[-1] += _encode_typed_event(
        "message_delta", delta={"stop_reason": "end_turn"}, usage=usage
    )
    frames[-1] += _encode_typed_event("message_stop")
    return frames


def encode_responses(chunks, streamed):
    part = {"type": "output_text", "text": "".join(chunks), "annotations": []}
    item = {"id": "msg_bench", "type": "message", "role": "assistant", "content": [part]}
    usage = {"input_tokens": 12, "output_tokens": 200, "total_tokens": 212}
    response = {"id": "resp_bench", "status": "completed", "output": [item], "usage": usage}
    if not streamed:
        return [json.dumps(response).encode()]
    frames = [
        _encode_typed_event("response.output_text.delta", item_id="msg_bench", delta=text)
        for text in chunks
    ]
    frames[-1] += _encode_typed_event("response.output_item.done", item=item)
    frames[-1] += _encode_typed_event("response.completed", response=response)
    return frames


def encode_interaction(chunks, streamed):
    metadata = {"id": _INTERACTION_ID, "object": "interaction", "model": "gemini-3.5-flash"}
    usage = {"total_tokens": 212, "total_input_tokens": 12, "total_output_tokens": 200}
    completed = metadata | {"status": "completed", "usage": usage}
    if not streamed:
        step = {"type": "model_output", "content": [{"type": "text", "text": "".join(chunks)}]}
        return [json.dumps(completed | {"steps": [step]}).encode()]

    def encode_event(kind, **fields):
        return _encode_frame({**fields, "event_type": kind}, kind)

    frames = [
        encode_event("step.delta", index=0, delta={"text": p, "type": "text"}) for p in chunks
    ]
    start_event = encode_event(
        "interaction.created", interaction=metadata | {"status": "in_progress"}
    )
    frames[0] = (
        start_event + encode_event("step.start", index=0, step={"type": "model_output"}) + frames[0]
    )
    frames[-1] += encode_event("step.stop", index=0) + encode_event(
        "interaction.completed", interaction=completed
    )
    frames[-1] += b"event: done\ndata: [DONE]\n\n"
    return frames


# By the last segment of a request's path. Gemini's own paths end with a model and a method.
ENCODER_BY_ENDPOINT = {
    "completions": encode_openai,
    "messages": encode_anthropic,
    "responses": encode_responses,
    "interactions": encode_interaction,
}


def number_interaction(reply, sequence_number):
    """Return `reply` with an interaction id that is unique to `sequence_number`."""
    default_id = _INTERACTION_ID.encode()
    return reply.replace(default_id, default_id[:-12] + b"%012d" % sequence_number)
