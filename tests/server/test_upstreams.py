"""Hand-offs to servers that are busy, break off, or spell things otherwise than vLLM."""

import asyncio
import json
import threading

import openai
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from tests.server.test_shapes import BODIES
from tests.support.scripted import Scripted
from tests.support.tiny import CANNED, user
from vllm_probes.server.events import read_events

WHOLE = {"id": "theirs", "choices": [{"index": 0, "text": "Hi", "message": {"content": "Hi"}, "finish_reason": "stop"}]}
# By API: an event with text, and one that reports an error.
EVENTS = {
    "/v1/chat/completions": ({"choices": [{"index": 0, "delta": {"content": "Hi"}}]}, {"error": {"message": "Oh"}}),
    "/v1/completions": ({"choices": [{"index": 0, "text": "Hi"}]}, {"choices": [{"finish_reason": "error"}]}),
    "/v1/responses": (
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.failed", "response": {"id": "theirs", "status": "failed"}},
    ),
    "/v1/messages": ({"type": "content_block_delta", "delta": {"text": "Hi"}}, {"type": "error", "error": {"a": 1}}),
}


@pytest.fixture(scope="module")
def scripted():
    with Scripted() as server:
        yield server


@pytest.fixture
def other(scripted):
    scripted.received.clear()
    scripted.reply(WHOLE)
    return scripted


def event(payload, form="data: %s\n\n"):
    return (form % json.dumps(payload)).encode()


def text_event(text, finish_reason=None):
    return {"id": "theirs", "choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


def test_invocations_spends_the_operators_key_only_for_a_client_with_ours(other, hand_off):
    server = hand_off(other.url, on_failure="local")
    for headers in ({}, {"authorization": "Bearer wrong"}):
        reply = requests.post(server.url + "/invocations", json={"messages": user("$report")}, headers=headers)
        assert reply.status_code == 401 and not other.received
    assert CANNED in str(requests.post(server.url + "/invocations", json={"messages": user("$canned")}).json())
    assert server.post("/invocations", messages=user("$report"))["choices"] == WHOLE["choices"]


@pytest.mark.parametrize("status", [429, 503, 529])
def test_a_busy_server_tells_the_client_how_long_to_wait(other, hand_off, status):
    other.reply({"error": "Organisation secret-org is over its quota"}, status, {"Retry-After": "7"})
    server = hand_off(other.url)
    replies = [server.send(path, stream=stream, **BODIES[path]("$report")) for path in BODIES for stream in (0, 1)]
    for reply in [*replies, server.send("/v1/completions", prompt=["Hi", "So $report"], max_tokens=1)]:
        assert (reply.status_code, reply.headers["retry-after"]) == (status, "7") and "secret" not in reply.text
    assert hand_off(other.url, on_failure="local").chat("$report", max_tokens=1).probes["fallback"]


def test_the_environments_proxies_are_used_and_log_no_key(other, proxy, hand_off):
    proxy.reply(WHOLE)
    address = f"localhost:{other.server_port}"
    assert hand_off(f"http://{address}").chat("$report").choices[0].message.content == "Hi"
    proxy.reply({}, 403)
    server = hand_off(f"https://{address}")
    assert server.send("/v1/completions", prompt="So $report").status_code == 502
    assert [line.split()[:2] for line, _ in proxy.received[-2:]] == [
        ["POST", f"http://{address}/v1/chat/completions"],
        ["CONNECT", address],
    ]
    assert not other.received and "big-key" not in server.log.read_text()


def test_half_an_emoji_goes_there_and_back(other, hand_off):
    other.reply(WHOLE | {"user": "\ud83d"})
    messages = [{"role": "user", "content": "$report", "name": "\ud83d"}]
    reply = hand_off(other.url, on_failure="local").post("/v1/chat/completions", messages=messages, user="\ud83d")
    assert (reply["probes"]["action"], reply["user"], other.received[0][1]["user"]) == ("handoff", "\ud83d", "\ud83d")


@pytest.mark.parametrize("prompt", ["So $report", ["So $report"], ["So $report", "So $canned"]], ids=str)
def test_events_in_another_spelling_arrive(other, hand_off, prompt):
    form = "id:1\r\ndata:%s\r\n\r\n"
    other.stream(b": wait\r\n\r\n", event(text_event("a data: b"), form), event(text_event("c", "stop"), form))
    events = list(hand_off(other.url).openai.completions.create(model="m", prompt=prompt, stream=True))
    own = [each for each in events if each.choices[0].index == 0]
    assert [each.choices[0].text for each in own] == ["a data: b", "c"] and own[0].probes["route"] == "hard"


@given(
    texts=st.lists(st.text(max_size=5), min_size=1, max_size=3),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    space=st.sampled_from(["", " "]),
    size=st.integers(1, 40),
)
def test_a_stream_reads_alike_however_it_is_spelled_and_cut(texts, newline, space, size):
    lines = [
        line for text in texts for line in (f"event:{space}e", f'data:{space}{{"a":', f"data:{json.dumps(text)}}}", "")
    ]
    content = ("\ufeff" + newline.join(lines) + newline).encode()

    async def chunks():
        for start in range(0, len(content), size):
            yield content[start : start + size]

    async def read():
        return [(each.name, each.payload) async for each in read_events(chunks())]

    assert asyncio.run(read()) == [(b"e", {"a": text}) for text in texts]


def test_a_list_of_one_prompt_is_streamed(other, hand_off, audited):
    other.stream(event(text_event("a")), has_arrived := threading.Event(), event(text_event("b", "stop")))
    client = hand_off(other.url).openai.with_options(timeout=10)
    first = next(events := iter(client.completions.create(model="m", prompt=["So $report"], stream=True)))
    has_arrived.set()
    assert [each.choices[0].text for each in (first, *events)] == ["a", "b"]
    assert audited(first.id)[0]["finish_reasons"] == ["handoff"]


def test_token_ids_do_not_go_to_another_vocabulary(tiny, other, hand_off):
    tokens, options = tiny.tokens("So $report 医師"), {"logit_bias": {"9": 1}, "stop_token_ids": [9], "seed": 3}
    for prompt in (tokens, [tokens], [tokens, tiny.tokens("So $canned")]):
        hand_off(other.url).post("/v1/completions", prompt=prompt, **options)
        assert other.received.pop()[1] == {"model": "big", "prompt": "So $report 医師", "seed": 3}
    hand_off(other.url, same_tokenizer=True).post("/v1/completions", prompt=tokens, **options)
    assert other.received.pop()[1] == {"model": "big", "prompt": tokens, **options}


@pytest.mark.parametrize("ending", ["early", "in an error"])
@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_breaks_off_is_an_error(other, hand_off, traced, path, ending):
    text, error = EVENTS[path]
    other.stream(event(text), *[event(error)] * (ending != "early"))
    server = hand_off(other.url, on_failure="local")
    failures = server.metric("vllm_probes_handoffs_total", outcome="error")
    reply, (line,) = traced(server, path, json={"model": "m", "stream": True, **BODIES[path]("$report")})
    assert line["finish_reasons"] == ["error"] and line["error"].endswith(f"ended {ending}")
    assert '"Hi"' in reply.text and ("ended early" in reply.text) == (ending == "early")
    assert server.metric("vllm_probes_handoffs_total", outcome="error") == failures + 1


def test_an_error_before_any_text_is_a_failure_like_any_other(other, hand_off):
    for stream in (False, True):
        error = {"error": {"message": "Oh"}}
        other.stream(event(error)) if stream else other.reply(error)
        with pytest.raises(openai.InternalServerError, match="is an error"):
            hand_off(other.url).chat("$report", stream=stream)
    assert hand_off(other.url, on_failure="local").chat("$report", max_tokens=1).probes["fallback"]


def test_the_clients_own_fault_is_not_audited_as_an_answer(other, hand_off, traced):
    other.reply({"error": {"message": "Too long"}}, 400)
    reply, (line,) = traced(hand_off(other.url), "/v1/completions", json={"prompt": "So $report"})
    assert (reply.status_code, reply.json()) == (400, {"error": {"message": "Too long"}})
    assert line["finish_reasons"] == ["rejected"] and "answered 400" in line["error"]
