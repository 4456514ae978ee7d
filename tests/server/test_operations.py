"""Shadow mode, live edits, the audit log and metrics."""

import copy
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.server.clients import call, completions
from tests.server.test_shapes import BODIES
from tests.support.servers import eventually
from tests.support.tiny import CANNED, MONITORS, PREFIX, ROUTES, user
from vllm_probes.routing.policy import Policy


def test_a_shadow_policy_changes_no_answer(tiny, use):
    server, prompt = use(mode="shadow", monitors=MONITORS), tiny.encode("$canned")
    ((tokens, report),) = server.ask([prompt], 8)
    assert (
        tokens
        == tiny.model.generate(
            tiny.model.lm_head.weight.new_tensor([prompt]).long(), max_new_tokens=8, do_sample=False
        )[0, len(prompt) :].tolist()
    )
    assert (report["route"], report["action"], report["shadow_route"]) == (None, "generate", "canned")


@pytest.mark.parametrize("content", [{"mode": "shadow"}, {"routes": [ROUTES[3]]}, {"routes": []}], ids=str)
def test_a_policy_that_enforces_nothing_refuses_nothing(use, content):
    reply = use(**content).chat("$canned", max_tokens=2, extra_body={"use_beam_search": True, "n": 2})
    assert "not supported" in reply.probes["error"]


def test_a_shadow_route_does_not_mask_an_enforcing_one(use):
    reply = call(completions, use(routes=[ROUTES[0] | {"mode": "shadow"}, *ROUTES[1:]]), "$canned $prefix", False)
    assert reply.text.startswith(PREFIX)
    assert (reply.probes[0]["route"], reply.probes[0]["shadow_route"]) == ("prefix", "canned")


def test_an_offset_moves_a_threshold(use):
    assert call(completions, use(offset={"canned": 1.5}), "Hello", False).text == CANNED


def test_under_load_each_request_sees_one_version(tiny, use):
    texts, done = {}, threading.Event()

    def edit(version):
        routes = [{"name": "canned", "when": "canned", "respond": f"Version {version}"}]
        texts[Policy.load(tiny.policy("draft", routes=routes)).digest] = f"Version {version}"
        return use(routes=routes)

    def ask():
        return server.openai.completions.create(model="m", prompt=["So $canned"] * 2)

    def hammer():
        own = []
        while not done.is_set():
            own.append(ask())
        return own

    server = edit(0)
    replies = [ask()]
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(hammer) for _ in range(3)]
        try:
            for version in (1, 2):
                edit(version)
                replies.append(ask())  # So that each version is seen, however slow the others are.
        finally:
            done.set()
    replies += [reply for future in futures for reply in future.result()]
    assert {reply.probes[0]["policy"] for reply in replies} == set(texts)
    assert all(choice.text == texts[reply.probes[0]["policy"]] for reply in replies for choice in reply.choices)


def test_a_config_map_swap_is_picked_up(tiny, server):
    live, data = tiny.folder / "policy.yaml", tiny.folder / "..data"
    for version in ("one", "two"):
        (tiny.folder / f"..{version}").mkdir()
        draft = tiny.policy("draft", routes=[{"name": version, "when": "canned"}])
        shutil.copy(draft, tiny.folder / f"..{version}" / "policy.yaml")
        (tiny.folder / "..next").symlink_to(f"..{version}")
        (tiny.folder / "..next").replace(data)
        if not live.is_symlink():
            live.unlink()
            live.symlink_to("..data/policy.yaml")
        server.use(draft)
        assert server.post("/v1/probes", prompt="So $canned")["route"] == version


@pytest.mark.parametrize(
    ("reason", "logged"), [("invalid", "unknown probe 'caned'"), ("needs_restart", "needs a restart")]
)
def test_a_bad_edit_keeps_the_last_good_policy(tiny, server, reason, logged):
    if reason == "invalid":
        tiny.policy(routes=[{"name": "x", "when": "caned"}])
    else:
        changed = copy.deepcopy(tiny.probes["canned"])
        changed.weights[0] *= 2
        changed.save(tiny.folder / "probes" / "canned")
    try:
        eventually(lambda: server.metric("vllm_probes_policy_stale"))
        assert server.metric("vllm_probes_policy_reload_failures_total", reason=reason) >= 1
        assert logged in server.log.read_text() and call(completions, server, "$canned", False).text == CANNED
    finally:
        tiny.probes["canned"].save(tiny.folder / "probes" / "canned")
        tiny.policy()
    eventually(lambda: not server.metric("vllm_probes_policy_stale"))


@pytest.mark.parametrize(
    "edit",
    [{"mode": "shadow"}, {"routes": [ROUTES[0] | {"mode": "shadow"}]}, {"routes": []}, {"mode": "shadow", "typo": 1}],
    ids=str,
)
def test_the_kill_switch_works_while_a_restart_is_pending(tiny, server, edit):
    added = copy.deepcopy(tiny.probes["canned"])
    added.weights[0] *= 3
    added.save(tiny.folder / "probes" / "added")
    try:
        eventually(lambda: server.metric("vllm_probes_policy_stale"))
        assert call(completions, server, "$canned", False).text == CANNED
        tiny.policy(**edit)
        eventually(lambda: server.post("/v1/probes", prompt="So $canned")["action"] == "generate")
        assert server.metric("vllm_probes_policy_stale")
    finally:
        shutil.rmtree(tiny.folder / "probes" / "added")
        tiny.policy()
    eventually(lambda: not server.metric("vllm_probes_policy_stale"))


def test_a_route_can_be_removed_while_another_waits_for_its_probe(tiny, server):
    pending = [ROUTES[2], {"name": "new", "when": "not_fitted_yet"}]
    tiny.policy(routes=[ROUTES[0], *pending])
    eventually(lambda: server.metric("vllm_probes_policy_stale"))
    assert server.post("/v1/probes", prompt="So $long")["action"] == "respond"  # `new` may be meant to replace it.
    tiny.policy(routes=pending)
    eventually(lambda: server.post("/v1/probes", prompt="So $canned")["action"] == "generate")


def test_a_cut_policy_never_goes_live(tiny, server):
    (tiny.folder / "policy.yaml").write_text("probes: probes\nroutes:\n")
    eventually(lambda: server.metric("vllm_probes_policy_stale"))
    assert "'routes' must not be empty" in server.log.read_text()
    assert call(completions, server, "$canned", False).text == CANNED


def test_an_edit_that_weakens_a_guard_is_a_warning(server, use):
    logged = len(server.log.read_text())
    use(routes=[ROUTES[0], ROUTES[2]])
    assert re.search("WARNING.*the route 'long' is gone", server.log.read_text()[logged:])


@pytest.mark.parametrize("expose", ["route", "none"])
def test_metrics_leave_out_what_clients_may_not_see_unless_asked(use, expose):
    def series():
        lines = server.session.get(server.url + "/metrics").text.splitlines()
        return {line for line in lines if line.startswith("vllm_probes_") and "_created" not in line}

    server = use(expose=expose)
    before = series()
    server.post("/v1/completions", prompt=["So $canned"] * 30)
    changed = {line.partition("{")[0].partition(" ")[0] for line in series() - before}
    assert changed == {"vllm_probes_requests_total"} | ({"vllm_probes_decisions_total"} if expose == "route" else set())

    counted = use(expose=expose, expose_metrics="scores").metric("vllm_probes_score_count", probe="canned")
    total = server.metric("vllm_probes_score_sum", probe="canned")
    assert "scores" not in server.send("/v1/completions", prompt=["So $canned"] * 30).text
    assert server.metric("vllm_probes_score_count", probe="canned") == counted + 30
    assert server.metric("vllm_probes_score_sum", probe="canned") == pytest.approx(total + 30 * (4 * 0.5 - 1), abs=0.01)


def test_the_audit_log_has_scores_but_no_text_whatever_is_exposed(tiny, use, audited):
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    reply = use(expose="none").chat("My secret $canned", n=2, temperature=1, extra_headers=headers)
    (line,) = audited(reply.id)
    assert (line["route"], line["action"], line["mode"], line["trace_id"], line["error"]) == (
        "canned",
        "respond",
        "enforce",
        "ab" * 16,
        None,
    )
    assert line["scores"]["canned"] > 0 and line["policy"] == Policy.load(tiny.folder / "policy.yaml").digest
    assert "secret" not in (tiny.folder / "audit.jsonl").read_text()


def test_disconnects_are_audited_and_leak_nothing(server, audited):
    # Eight streams take every slot, so the ninth request is dropped while it queues.
    streams = [server.chat("$prefix", stream=True, max_tokens=400, extra_body={"ignore_eos": True}) for _ in range(8)]
    ids = [next(iter(stream)).id for stream in streams]
    with pytest.raises(requests.Timeout):
        body = {"messages": user("Hi"), "request_id": "queued"}
        server.session.post(server.url + "/v1/chat/completions", json=body, timeout=0.5)
    assert audited("queued")[0]["aborted"]
    for stream in streams:
        stream.close()
    assert {(line["aborted"], line["route"]) for request_id in ids for line in audited(request_id)} == {
        (True, "prefix")
    }
    assert call(completions, server, "$canned", False).text == CANNED
    eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_request_that_vllm_rejects_is_audited_without_its_text(server, traced, path, stream):
    counted = server.metric("vllm_probes_errors_total", kind="rejected")
    for fault in ({"model": "absent"}, {"temperature": "A secret"}, BODIES[path]("A secret" + " z" * 600)):
        reply, (line,) = traced(server, path, json={"model": "m", "stream": stream, **BODIES[path]("Hi"), **fault})
        assert (line["action"], line["finish_reasons"]) == ("error", ["rejected"]) and "secret" not in str(line)
        assert line["error"] == f"the request was rejected with a {reply.status_code}"
    reply, (line,) = traced(server, path, data=b"{", headers={"content-type": "application/json"})
    assert reply.status_code == 400 and line["finish_reasons"] == ["rejected"]
    assert server.metric("vllm_probes_errors_total", kind="rejected") == counted + 4


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": ["Hi", "Ho"]}), ("/v1/chat/completions/batch", {"messages": [user("Hi")] * 2})],
)
def test_a_disconnect_from_several_prompts_logs_no_traceback(server, audited, path, body):
    logged, name = len(server.log.read_text()), f"several-{len(path)}"
    with pytest.raises(requests.Timeout):
        body = body | {"max_tokens": 480, "ignore_eos": True, "request_id": name}
        server.session.post(server.url + path, json=body, timeout=0.3)
    assert eventually(lambda: [line["aborted"] for line in audited(name)] == [True, True])
    assert server.chat("$canned").probes["route"] == "canned" and "Traceback" not in server.log.read_text()[logged:]


def test_metrics_count_what_happened(use):
    server = use(routes=[ROUTES[3] | {"mode": "shadow"}, *ROUTES[:3]])
    series = [
        ("vllm_probes_decisions_total", {"route": "canned", "action": "respond", "mode": "enforce"}),
        ("vllm_probes_decisions_total", {"route": "report", "mode": "shadow"}),
        ("vllm_probes_decisions_total", {"route": "default", "action": "generate"}),
        ("vllm_probes_errors_total", {"kind": "unroutable"}),
        ("vllm_probes_long_prompts_total", {}),
        ("vllm_probes_score_count", {"probe": "canned"}),
    ]
    before = [server.metric(name, **labels) for name, labels in series]
    server.chat("$canned $report"), server.chat("$canned"), server.chat("z " * 100, max_tokens=1)
    server.send("/v1/completions", prompt="Hi", use_beam_search=True)
    assert [server.metric(name, **labels) - count for (name, labels), count in zip(series, before, strict=True)] == [
        2,
        1,
        1,
        1,
        1,
        3,
    ]
    assert server.metric("vllm_probes_policy_info") == 1
