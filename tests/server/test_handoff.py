"""Hand-offs to a second real vLLM, and to servers that do not answer."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.server.clients import APIS, NO_THINKING, call, chat
from tests.server.test_shapes import BODIES
from tests.support.engines import SMALL_FLAGS
from tests.support.servers import KEY, Served, eventually
from tests.support.tiny import CANNED, Tiny, user
from vllm_probes.cli.launch import VLLM_COMMAND
from vllm_probes.cli.serve import with_platform_defaults


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """Stock vLLM, with another model and another key."""
    model = Tiny(tmp_path_factory.mktemp("big"), "qwen3", intermediate_size=128).path
    flags = with_platform_defaults([*SMALL_FLAGS, "--served-model-name", "big", "m", "--api-key", "big-key"])
    with Served([*VLLM_COMMAND, "serve", model, *flags]).with_clients("big-key") as server:
        yield server


@pytest.fixture
def port():
    """Bound, so nobody else has it. Until it listens, it refuses connections."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        own.settimeout(60)
        yield own, f"http://127.0.0.1:{own.getsockname()[1]}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_the_other_server_answers(big, hand_off, api, stream):
    server = hand_off(big.url)
    generated = server.metric("vllm:generation_tokens_total")
    reply = call(api, server, "$report Hello", stream, max_tokens=5)
    direct = call(api, big, "$report Hello", stream, expects_probes=False, max_tokens=5)
    assert (reply.text, reply.finish) == (direct.text, direct.finish) and reply.text
    assert (reply.probes[0]["route"], reply.probes[0]["action"]) == ("hard", "handoff")
    assert server.metric("vllm:generation_tokens_total") == generated
    assert call(api, server, "$canned", stream).text == CANNED


def test_it_shows_in_headers_the_audit_log_and_metrics(big, hand_off, audited):
    server = hand_off(big.url)
    counted = server.metric("vllm_probes_handoffs_total", route="hard", outcome="answered")
    reply = server.send("/v1/chat/completions", messages=user("$report"), max_tokens=1, request_id="handed")
    assert (reply.headers["x-probes-action"], reply.json()["model"]) == ("handoff", "big")
    assert [(line["action"], line["finish_reasons"]) for line in audited("handed")] == [("handoff", ["handoff"])]
    assert server.metric("vllm_probes_handoffs_total", route="hard", outcome="answered") == counted + 1
    too_long = server.send("/v1/chat/completions", messages=user("$report" + " z" * 140), max_tokens=1)
    assert too_long.status_code == 400 and "256" in too_long.text  # The other server's own words.


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_several_prompts_goes_its_own_way(big, hand_off, stream):
    server, prompts = hand_off(big.url), ["Hi", "So $report", "So $canned", "So $report too"]
    result = server.openai.completions.create(model="m", prompt=prompts, max_tokens=3, temperature=0, stream=stream)
    texts = [""] * 4
    for choice in (choice for event in (result if stream else [result]) for choice in event.choices):
        texts[choice.index] += choice.text
    alone = [server.post("/v1/completions", prompt=each, max_tokens=3, temperature=0) for each in prompts]
    assert texts == [each["choices"][0]["text"] for each in alone]
    assert stream or result.usage.completion_tokens == sum(each["usage"]["completion_tokens"] for each in alone)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_id_that_the_client_gets_is_in_the_audit_log(big, hand_off, traced, path, stream):
    reply, (line,) = traced(hand_off(big.url), path, json={"model": "m", "stream": stream, **BODIES[path]("$report")})
    (client_id,) = set(re.findall(r'"id": ?"((?:chatcmpl|cmpl|resp)[-_][^"]+)"', reply.text))
    assert re.sub("[-_]0$", "", line["request_id"]) == client_id != line["upstream_id"]
    assert (line["finish_reasons"], line["error"]) == (["handoff"], None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_goes_on_here_and_there(big, hand_off, stream):
    server, history, previous = hand_off(big.url), [], None
    for text, expected in (("$report One", big), ("Two", server), ("$report Three", big)):
        options = {"model": "m", "max_output_tokens": 4, "temperature": 0, "extra_body": NO_THINKING}
        result = server.openai.responses.create(input=text, previous_response_id=previous, stream=stream, **options)
        answer = list(result)[-1].response if stream else result
        whole = expected.openai.responses.create(input=[*history, *user(text)], **options)
        assert (answer.output_text, answer.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
        assert server.openai.responses.retrieve(answer.id).output_text == answer.output_text != ""
        assert answer.previous_response_id == previous
        history, previous = [*history, *user(text), {"role": "assistant", "content": answer.output_text}], answer.id


def test_a_disconnect_cancels_a_local_fallback(hand_off, port, audited):
    server = hand_off(port[1], on_failure="local")
    body = {"messages": user("$report"), "max_tokens": 480, "ignore_eos": True, "request_id": "fell-back"}
    with pytest.raises(requests.Timeout):
        server.session.post(server.url + "/v1/chat/completions", json=body, timeout=1)
    assert [(line["fallback"], line["aborted"]) for line in audited("fell-back")] == [(True, True)]


def test_a_disconnect_cancels_it_there(big, hand_off, audited):
    server, generated = hand_off(big.url), big.metric("vllm:generation_tokens_total")
    with server.chat(
        "$report", stream=True, max_tokens=230, extra_body={"ignore_eos": True, "request_id": "gone"}
    ) as s:
        next(iter(s))
    assert audited("gone")[0]["aborted"]
    eventually(lambda: big.metric("vllm:num_requests_running") == 0)
    assert big.metric("vllm:generation_tokens_total") < generated + 230


def test_no_credential_is_forwarded_and_silence_is_a_502(hand_off, port):
    port[0].listen()
    server = hand_off(port[1], timeout=1)
    with ThreadPoolExecutor() as pool:
        headers = {"cookie": "secret", "x-api-key": "secret"}
        asking = pool.submit(server.chat, "$report", extra_headers=headers)
        with port[0].accept()[0] as connection:
            received = connection.recv(1 << 16).decode()
            with pytest.raises(openai.InternalServerError, match="502.*timed out"):
                asking.result()
    assert "Bearer big-key" in received and KEY not in received and "secret" not in received


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_a_502_or_a_local_answer(use, hand_off, port, stream):
    local = call(chat, use(), "$report", stream, max_tokens=4)
    server = hand_off(port[1])
    for path, body in BODIES.items():
        reply = server.send(path, stream=stream, **body("$report"))
        assert reply.status_code == 502 and "hand-off failed" in reply.text and "127.0.0.1" not in reply.text
    server = hand_off(port[1], on_failure="local")
    replies = [call(api, server, "$report", stream, max_tokens=4) for api in APIS]
    assert replies[0].reasoning == local.reasoning
    assert {(each.probes[0]["route"], each.probes[0]["fallback"], each.finish) for each in replies} == {
        ("hard", True, "length")
    }


def test_a_loop_is_cut(running, hand_off):
    reply = hand_off(running.url, model="m", api_key_env="OWN_KEY").send("/v1/completions", prompt="So $report")
    assert reply.status_code == 502 and "loop" in reply.text


def test_a_shadow_hand_off_calls_nobody(use, port):
    server = use(routes=[{"name": "hard", "when": "report", "mode": "shadow", "handoff": {"url": port[1]}}])
    assert server.chat("$report", max_tokens=1).probes["shadow_route"] == "hard"
