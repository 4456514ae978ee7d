import pytest

from tests.server.test_shapes import BODIES
from tests.support.sentences import SENTENCES
from tests.support.servers import eventually
from tests.support.tiny import user
from vllm_probes.cli.main import main
from vllm_probes.core.files import digest

POLICIES = {"clinic": "clinic.yaml", "shop": "shop.yaml"}


@pytest.fixture
def tenants(tiny, use):
    for name in ("clinic", "shop"):
        (tiny.folder / f"{name}.yaml").write_text(f"routes: [{{name: {name}, when: canned, respond: For {name}.}}]")
    return lambda **content: use(**{"tenants": {"header": "X-Tenant", "policies": POLICIES}} | content)


def ask(server, tenant, path="/v1/completions", **fields):
    body = {"model": "m", **BODIES[path]("$canned"), **fields}
    return server.session.post(server.url + path, json=body, headers={"x-tenant": tenant})


def route_for(*arguments, **fields):
    return ask(*arguments, **fields).headers.get("x-probes-route")


def test_the_header_alone_selects_the_tenant(tenants, audited):
    server = tenants(expose="route")
    for path in BODIES:
        for stream in (False, True):
            routes = [route_for(server, tenant, path, stream=stream) for tenant in ("clinic", "shop", "other", None)]
            assert routes == ["clinic", "shop", "canned", "canned"]
        assert [route_for(server, tenant, path, model="clinic") for tenant in (None, "shop")] == ["canned", "shop"]
    reply = server.chat("$canned", user="ada", extra_headers={"x-tenant": "shop"})
    assert reply.choices[0].message.content == "For shop." and "scores" not in reply.probes
    assert [(line["tenant"], line["user"]) for line in audited(reply.id)] == [("shop", "ada")]
    assert server.metric("vllm_probes_decisions_total", tenant="shop", route="shop") >= 1


def test_without_a_header_in_the_policy_the_models_name_does(tenants):
    server = tenants(tenants={"policies": POLICIES})
    for path in BODIES:
        assert [route_for(server, "shop", path, model=name) for name in ("clinic", "m")] == ["clinic", "canned"]


def test_a_bad_edit_to_one_tenant_leaves_the_others_alone(tiny, tenants):
    server = tenants()
    (tiny.folder / "clinic.yaml").write_text("routes:")
    (tiny.folder / "shop.yaml").write_text("routes: [{name: edited, when: canned}]")
    eventually(lambda: route_for(server, "shop") == "edited" and server.metric("vllm_probes_policy_stale"))
    assert route_for(server, "clinic") == "clinic"
    # The root's kill switch reaches it all the same, and so do its undoing and `expose`.
    for edit, route in (({"mode": "shadow"}, "default"), ({}, "clinic"), ({"expose": "none"}, None)):
        tiny.policy(tenants={"header": "x-tenant", "policies": {"clinic": "clinic.yaml"}}, **edit)
        eventually(lambda: route_for(server, "clinic") == route)  # noqa: B023


@pytest.mark.parametrize("content", [None, "routes: [{name: a, when: caned}]"], ids=["missing", "invalid"])
def test_a_tenant_whose_file_cannot_be_loaded_never_gets_the_roots_policy(tiny, tenants, traced, content):
    server, path = tenants(routes=[]), tiny.folder / "next.yaml"
    path.write_text(content) if content else path.unlink(missing_ok=True)
    edit = {"routes": [], "tenants": {"header": "x-tenant", "policies": {"clinic": "next.yaml", "new": "next.yaml"}}}
    tiny.policy(**edit)
    eventually(lambda: server.metric("vllm_probes_policy_stale"))
    assert route_for(server, "clinic") == "clinic"
    for api in BODIES:
        reply, (line,) = traced(server, api, {"x-tenant": "new"}, json={"model": "m", **BODIES[api]("Hi")})
        assert (reply.status_code, line["tenant"]) == (503, "new") and "no valid policy" in reply.text
    tiny.policy(mode="shadow", **edit)
    eventually(lambda: ask(server, "new").ok)
    tiny.policy(**edit)
    path.write_text("routes: [{name: next, when: canned}]")
    eventually(lambda: [route_for(server, tenant) for tenant in ("clinic", "new")] == ["next", "next"])
    eventually(lambda: not server.metric("vllm_probes_policy_stale"))


def test_no_tenant_hits_anothers_cached_prompt(tenants):
    server = tenants()

    def hits(tenant, **fields):
        before = server.metric("vllm:prefix_cache_hits_total")
        assert ask(server, tenant, "/v1/chat/completions", messages=user(" ".join(SENTENCES[40:43])), **fields).ok
        return server.metric("vllm:prefix_cache_hits_total") > before

    callers = ["clinic", "shop", "unlisted", None]
    assert [hits(tenant) for tenant in callers * 2] == [False] * 4 + [True] * 4
    assert [hits("clinic", cache_salt="a"), hits("clinic", cache_salt="a"), hits(None, cache_salt="a")] == [0, 1, 0]
    assert not hits(None, cache_salt=digest("clinic", "", length=64))  # What the tenant's salt comes to.


def test_a_tenant_inherits_expose_unless_it_sets_its_own(tiny, tenants):
    (tiny.folder / "shop.yaml").write_text("expose: route\nroutes: [{name: shop, when: canned}]")
    server = tenants(expose="none")
    assert [route_for(server, tenant) for tenant in ("clinic", "shop")] == [None, "shop"]
    assert "probes" not in ask(server, "clinic").json()


def test_check_prints_every_digest_that_answers_carry(tiny, tenants, capsys):
    server = tenants()
    assert main(["check", str(tiny.folder / "policy.yaml")]) == 0
    printed, digests = (
        capsys.readouterr().out,
        {ask(server, name).json()["probes"]["policy"] for name in (None, *POLICIES)},
    )
    assert len(digests) == 3 and all(f"version {each}" in printed for each in digests)
