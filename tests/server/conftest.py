import secrets
import shutil

import pytest

from tests.support.scripted import Scripted
from tests.support.servers import KEY, Served, audit_lines, eventually
from tests.support.tiny import ROUTES, Tiny


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("served"), "qwen3")
    for name in ("prompt_last", "prompt_mean"):  # With these, requests could not switch thinking off.
        del tiny.probes[name]
        shutil.rmtree(tiny.folder / "probes" / name)
    return tiny


@pytest.fixture(scope="package")
def proxy():
    with Scripted() as server:
        yield server


@pytest.fixture(scope="package")
def running(tiny, proxy):
    """One server for the whole package, with both kinds of parser. Tests change its policy while it runs."""
    flags = [
        "--reasoning-parser",
        "qwen3",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
        "--max-model-len",
        "512",
        "--served-model-name",
        "m",
        "clinic",
        "--audit-log",
        str(tiny.folder / "audit.jsonl"),
    ]
    env = {"OWN_KEY": KEY, "BIG_KEY": "big-key", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    # Only a hand-off to `localhost` goes through the proxy.
    env |= {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "127.0.0.1"}
    with Served.tiny(tiny, tiny.policy(), *flags, **env) as server:
        yield server
        assert server.process.poll() is None


@pytest.fixture
def use(tiny, running):
    def use(**content):
        running.use(tiny.policy(**content))
        return running

    return use


@pytest.fixture
def server(use):
    return use()


@pytest.fixture
def audited(tiny):
    """The audit log's lines of a request."""
    path = tiny.folder / "audit.jsonl"
    return lambda id_: eventually(lambda: [line for line in audit_lines(path) if id_ in line["request_id"]])


@pytest.fixture
def traced(tiny):
    """Posts a request, and returns its response and its lines of the audit log."""

    def traced(server, path, headers=(), **options):
        trace = secrets.token_hex(16)
        headers = {"traceparent": f"00-{trace}-{'ab' * 8}-01", **dict(headers)}
        reply, log = server.session.post(server.url + path, headers=headers, **options), tiny.folder / "audit.jsonl"
        return reply, eventually(lambda: [line for line in audit_lines(log) if line["trace_id"] == trace])

    return traced


@pytest.fixture
def hand_off(use):
    def hand_off(url, **options):
        to = {"url": url + "/v1", "model": "big", "api_key_env": "BIG_KEY"} | options
        return use(routes=[ROUTES[0], {"name": "hard", "when": "report", "handoff": to}])

    return hand_off
