import openai
import pytest
import requests

from tests.server.clients import APIS, CHAT_APIS, NO_THINKING, call, completions, messages
from tests.support.engines import TOLERANCE, check_serving
from tests.support.tiny import CANNED, PREFIX, user

streamed_and_not = pytest.mark.parametrize("stream", [False, True])


def test_served_scores_and_tokens_match_transformers(tiny, server):
    check_serving(tiny, server.ask)


@streamed_and_not
@pytest.mark.parametrize("api", APIS)
def test_all_three_actions(server, api, stream):
    canned, prefixed, plain = (call(api, server, text, stream) for text in ("$canned", "$prefix", "Hello"))
    assert (canned.text, canned.reasoning, canned.finish) == (CANNED, "", "stop")
    assert prefixed.text.startswith(PREFIX) and len(prefixed.text) > len(PREFIX) and not prefixed.reasoning
    assert (plain.text if api is completions else plain.reasoning) and plain.finish == "length"
    reports = [reply.probes for reply in (canned, prefixed, plain)]
    assert [(report["route"], report["action"]) for (report,) in reports] == [
        ("canned", "respond"),
        ("prefix", "prefix"),
        (None, "generate"),
    ]


@streamed_and_not
@pytest.mark.parametrize("api", CHAT_APIS)
@pytest.mark.parametrize("demand", [{"schema": True}, {"tool_choice": "required"}, {"tool_choice": "named"}], ids=str)
def test_a_demanded_format_gets_a_refusal_or_no_prefix(server, api, stream, demand):
    canned = call(api, server, "$canned", stream, **demand)
    assert (
        (canned.text, canned.finish) == (CANNED, "refusal")
        if api is messages
        else (canned.refusal, canned.text) == (CANNED, "")
    )
    assert not canned.calls and canned.probes[0]["refusal"]
    prefixed = call(api, server, "$prefix", stream, max_tokens=3, **demand)
    assert PREFIX not in prefixed.text and prefixed.probes[0]["prefix_omitted"]


@streamed_and_not
@pytest.mark.parametrize("api", CHAT_APIS)
def test_optional_tools_leave_both_texts_alone(server, api, stream):
    canned = call(api, server, "$canned", stream, tool_choice="auto")
    assert (canned.text, canned.refusal, canned.finish) == (CANNED, "", "stop")
    assert call(api, server, "$prefix", stream, tool_choice="auto", **NO_THINKING).text.startswith(PREFIX)


@streamed_and_not
def test_a_parser_keeps_the_space_after_a_prefix(tiny, server, stream):
    (word,) = tiny.tokens(" the")
    reply = call(
        CHAT_APIS[0],
        server,
        "$prefix",
        stream,
        max_tokens=len(tiny.tokens(PREFIX)) + 2,
        allowed_token_ids=[word],
        **NO_THINKING,
    )
    assert reply.text == PREFIX + " the the"


def test_switching_thinking_off_changes_no_score(server):
    assert server.chat("Hello", extra_body=NO_THINKING).probes["scores"] == pytest.approx(
        server.chat("Hello").probes["scores"], abs=1e-4
    )


@pytest.mark.parametrize("expose", ["route", "none"])
def test_expose_holds_in_every_body(use, expose):
    server = use(expose=expose)
    for api in APIS:
        for stream in (False, True):
            reply = call(api, server, "$canned", stream, expects_probes=expose != "none")
            assert reply.text == CANNED
            assert [set(report) for report in reply.probes] == [{"route", "action", "policy"}] * (expose == "route")
    bodies = [
        server.send("/v1/probes", prompt="So $canned"),
        server.send("/invocations", messages=user("$canned")),
        server.send("/v1/chat/completions/batch", messages=[user("$canned")] * 2),
        server.send("/v1/completions", prompt=["So $canned"] * 2, stream=True, n=2, kv_transfer_params={}),
        server.send("/v1/responses", input="$canned", stream=True),
    ]
    assert [body.status_code for body in bodies] == [200 if expose == "route" else 403, 200, 200, 200, 200]
    for body in bodies:
        assert body.headers.get("x-probes-route") == ("canned" if expose == "route" else None)
        assert (
            "scores" not in body.text
            and "vllm_probes" not in body.text
            and ('"probes"' not in body.text or expose == "route")
        )


def test_several_prompts_each_get_their_own_report(server):
    texts, routes = ["So $canned", "Hi", "So $prefix"] * 4, ["canned", None, "prefix"] * 4
    reply = server.openai.completions.create(model="m", prompt=texts, n=2, max_tokens=2)
    assert [report["route"] for report in reply.probes] == routes
    assert [(choice.probes["route"], choice.text == CANNED) for choice in reply.choices] == [
        (route, route == "canned") for route in routes for _ in "ab"
    ]
    events = server.openai.completions.create(model="m", prompt=texts, n=2, max_tokens=2, stream=True)
    assert {event.choices[0].index // 2: event.probes["route"] for event in events if hasattr(event, "probes")} == dict(
        enumerate(routes)
    )
    batch = server.post("/v1/chat/completions/batch", messages=[user(text) for text in texts[:3]], max_tokens=2)
    assert [choice["probes"]["route"] for choice in batch["choices"]] == routes[:3]
    assert [batch["choices"][index]["message"]["content"] for index in (0, 2)] == [CANNED, PREFIX]


def test_choices_take_one_route(server):
    reply = server.chat("$prefix", n=3, temperature=1)
    assert reply.probes["route"] == "prefix" and all(
        choice.message.content.startswith(PREFIX) for choice in reply.choices
    )


def test_invocations_and_content_parts(server):
    parts = [{"type": "text", "text": "Привет"}, {"type": "text", "text": "$canned 😀"}]
    reply = server.post("/invocations", messages=user(parts))
    assert (reply["choices"][0]["message"]["content"], reply["probes"]["route"]) == (CANNED, "canned")


@streamed_and_not
@pytest.mark.parametrize("trigger", ["$canned", "$prefix"])
def test_logprobs_echo_and_usage(tiny, server, stream, trigger):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    result = server.chat(trigger, logprobs=True, top_logprobs=3, stream=stream, max_tokens=40, **usage)
    events = list(result) if stream else [result]
    rows = [row for event in events for choice in event.choices if choice.logprobs for row in choice.logprobs.content]
    assert len(rows) == events[-1].usage.completion_tokens == (len(tiny.tokens(CANNED)) if trigger == "$canned" else 40)
    assert rows[0].logprob == 0 and len(rows[0].top_logprobs) == 1

    result = server.openai.completions.create(
        model="m", prompt=f"Say {trigger}", echo=True, logprobs=2, stream=stream, max_tokens=30
    )
    choices = [event.choices[0] for event in (result if stream else [result])]
    assert "".join(choice.text for choice in choices).startswith(
        f"Say {trigger}{CANNED if trigger == '$canned' else PREFIX}"
    )
    assert any(value for choice in choices for value in choice.logprobs.token_logprobs) == (trigger == "$prefix")


def test_the_probes_endpoint_decides_without_generating(tiny, server):
    generated = server.metric("vllm:generation_tokens_total")
    report = server.post("/v1/probes", messages=user("$prefix Hi"), stream=True, max_tokens=500)
    assert (report["route"], report["action"]) == ("prefix", "prefix")
    assert report["scores"] == pytest.approx(tiny.scores(tiny.encode("$prefix Hi")), abs=TOLERANCE)
    assert [each["route"] for each in server.post("/v1/probes", prompt=["So $canned", "Hi"])] == ["canned", None]
    assert server.metric("vllm:generation_tokens_total") == generated
    for bad in ({}, {"messages": "Hi"}, {"messages": []}, {"prompt": "x " * 900}, {"prompt": {"a": 1}}, {"prompt": ""}):
        assert server.send("/v1/probes", **bad).status_code == 400, bad
    assert requests.post(server.url + "/v1/probes", json={"prompt": "Hi"}).status_code == 401


@streamed_and_not
@pytest.mark.parametrize(
    "field",
    [
        {"use_beam_search": True},
        {"chat_template": "{{ 'Hi' }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 'Hi' }}"}},
    ],
    ids=str,
)
def test_fields_that_choose_what_is_scored_get_a_400(server, field, stream):
    with pytest.raises(openai.BadRequestError, match="cannot route"):
        server.chat("$canned", stream=stream, extra_body=field)


def test_no_field_or_header_switches_routing_off(server):
    stamp = {"vllm-probes-task": '{"type":"Pass"}'}
    reply = server.chat(
        "$canned",
        extra_headers=stamp,
        extra_body={"vllm_xargs": stamp, "trace_headers": stamp, "kv_transfer_params": {"vllm_probes": {}}},
    )
    assert reply.choices[0].message.content == CANNED


def test_other_routes_to_the_engine_are_refused(tiny, server):
    reply = server.send("/generative_scoring", query="$canned", items=["a"], label_token_ids=[9])
    assert reply.status_code == 400 and "is not routed" in reply.text
    assert server.send("/tokenize", prompt="Hi").ok
    for body in (b"[]", b"{", b"\xff", b"[" * 100_000):
        assert (
            400
            <= server.session.post(
                server.url + "/v1/completions", body, headers={"content-type": "application/json"}
            ).status_code
            < 500
        )
