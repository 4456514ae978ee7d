"""Suffixes and sticky routes, on every API."""

import pytest

from tests.server.clients import APIS, NO_THINKING, call, chat, completions
from tests.server.test_shapes import assistant
from tests.support.tiny import CANNED, MONITORS, PREFIX, ROUTES, STOP, user

SUFFIX = " Not legal advice ⚖️."
SUFFIXED = [ROUTES[2] | {"suffix": SUFFIX}, ROUTES[3] | {"suffix": SUFFIX}]
STICKY = [ROUTES[0] | {"sticky": True}, ROUTES[2]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_suffix_ends_the_answer(use, api, stream):
    server = use(routes=SUFFIXED)
    alone, both = (call(api, server, text, stream) for text in ("$report", "$prefix"))
    assert alone.text.endswith(SUFFIX) and SUFFIX not in alone.reasoning and alone.probes[0]["action"] == "suffix"
    assert both.text.startswith(PREFIX) and both.text.endswith(SUFFIX) and len(both.text) > len(PREFIX + SUFFIX)


@pytest.mark.parametrize("stream", [False, True])
def test_a_suffix_survives_a_stop_string_and_yields_to_a_schema(tiny, use, stream):
    server, (word,) = use(routes=SUFFIXED), tiny.tokens(" the")
    reply = call(chat, server, "$report", stream, allowed_token_ids=[word], stop=["e the", "legal"], **NO_THINKING)
    assert (reply.text.strip(), reply.finish) == ("th" + SUFFIX, "stop")
    reply = call(chat, server, "$report", stream, schema=True, max_tokens=3)
    assert SUFFIX not in reply.text and reply.probes[0]["suffix_omitted"]


def test_a_stopped_answer_has_no_suffix(tiny, use):
    server = use(routes=SUFFIXED, monitors=MONITORS)
    reply = call(completions, server, "$report", False, allowed_token_ids=tiny.tokens("$leak"))
    assert reply.text == STOP and reply.probes[0]["suffix_omitted"]
    assert call(completions, server, "$report", True, max_tokens=2).text.endswith(SUFFIX)


@pytest.mark.parametrize("stream", [False, True])
def test_a_sticky_route_holds_for_the_conversation(tiny, use, stream):
    server = use(routes=STICKY)
    history = user("$canned") + assistant(CANNED) + user("Go on, please.") + assistant(CANNED) + user("$prefix Now?")
    counted = server.metric("vllm_probes_sticky_total", route="canned")
    for path, body in {
        "/v1/chat/completions": {"messages": history},
        "/v1/responses": {"input": history},
        "/v1/messages": {"messages": history, "max_tokens": 5},
        "/v1/completions": {"prompt": tiny.encode(history)},
    }.items():
        reply = server.send(path, stream=stream, **body)
        assert reply.headers["x-probes-route"] == "canned" and '"sticky":true' in reply.text, path
    assert server.metric("vllm_probes_sticky_total", route="canned") == counted + 4
    assert server.post("/v1/probes", messages=user("$prefix") + assistant("$canned") + user("Hi"))["route"] is None


def test_a_sticky_route_in_shadow_mode(use):
    server = use(routes=STICKY, mode="shadow")
    report = server.post("/v1/probes", messages=user("$canned") + assistant("No.") + user("Go on."))
    assert (report["route"], report["shadow_route"], report["sticky"]) == (None, "canned", True)
