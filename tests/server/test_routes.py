"""Suffixes, sticky routes and tenants, on every API."""

import pytest

from tests.server.clients import APIS, NO_THINKING, call, chat, completions
from tests.server.test_shapes import BODIES, assistant
from tests.support.servers import eventually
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


@pytest.fixture
def tenants(tiny, use):
    for name in ("clinic", "shop"):
        (tiny.folder / f"{name}.yaml").write_text(f"routes: [{{name: {name}, when: canned, respond: For {name}.}}]")
    policies = {"clinic": "clinic.yaml", "shop": "shop.yaml"}
    return lambda **content: use(tenants={"header": "X-Tenant", "policies": policies}, **content)


def route_for(server, tenant, path="/v1/completions", **fields):
    body = {"model": "m", **BODIES[path]("$canned"), **fields}
    return server.session.post(server.url + path, json=body, headers={"x-tenant": tenant}).headers["x-probes-route"]


def test_a_header_or_the_models_name_selects_the_tenant(tenants, audited):
    server = tenants()
    for path in BODIES:
        for stream in (False, True):
            routes = [route_for(server, tenant, path, stream=stream) for tenant in ("clinic", "shop", "other", None)]
            assert routes == ["clinic", "shop", "canned", "canned"]
        assert [route_for(server, tenant, path, model="clinic") for tenant in (None, "shop")] == ["clinic", "shop"]
    reply = server.chat("$canned", user="ada", extra_headers={"x-tenant": "shop"})
    assert reply.choices[0].message.content == "For shop." and "scores" not in reply.probes
    assert [(line["tenant"], line["user"]) for line in audited(reply.id)] == [("shop", "ada")]
    assert server.metric("vllm_probes_decisions_total", tenant="shop", route="shop") >= 1


def test_a_bad_edit_to_one_tenant_leaves_the_others_alone(tiny, tenants):
    server = tenants()
    (tiny.folder / "clinic.yaml").write_text("routes:")
    (tiny.folder / "shop.yaml").write_text("routes: [{name: edited, when: canned}]")
    eventually(lambda: route_for(server, "shop") == "edited" and server.metric("vllm_probes_policy_stale"))
    assert route_for(server, "clinic") == "clinic"
    # The root's kill switch reaches it all the same.
    tiny.policy(mode="shadow", tenants={"header": "x-tenant", "policies": {"clinic": "clinic.yaml"}})
    eventually(lambda: route_for(server, "clinic") == "default")
