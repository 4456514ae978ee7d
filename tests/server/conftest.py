import shutil

import pytest

from tests.support.servers import KEY, Served, audit_lines, eventually
from tests.support.tiny import Tiny


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("served"), "qwen3")
    for name in ("prompt_last", "prompt_mean"):  # With these, requests could not switch thinking off.
        del tiny.probes[name]
        shutil.rmtree(tiny.folder / "probes" / name)
    return tiny


@pytest.fixture(scope="package")
def running(tiny):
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
    with Served.tiny(tiny, tiny.policy(), *flags, OWN_KEY=KEY, BIG_KEY="big-key") as server:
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
