import os
import signal
from unittest.mock import Mock

import psutil
import pytest

from tests.support.servers import Served, audit_lines, eventually
from tests.support.tiny import user
from vllm_probes.fitting.examples import read_examples
from vllm_probes.request.call import Call
from vllm_probes.request.request import Origin, RoutedRequest
from vllm_probes.request.served import ServedPolicy
from vllm_probes.routing.policy import Policy
from vllm_probes.routing.weights import Weights
from vllm_probes.server.audit import MAX_PENDING_LINES, AuditLog


@pytest.fixture
def ended(tiny):
    policy = Policy.load(tiny.policy("draft"))
    call = Call(ServedPolicy(policy, Weights([policy]), tiny.reader.renderer))
    return lambda name, tokens=(): RoutedRequest(name, call, Origin(0), list(tokens), print)


def test_a_full_disk_drops_counts_and_logs(ended, monkeypatch):
    monkeypatch.setattr("vllm_probes.server.audit.logger", logger := Mock())
    log = AuditLog("/dev/full", (dropped := []).append)
    log.observe(ended("a")), log.observe(ended("b"))
    log.close()
    assert sum(dropped) == 2 and "No space left" in str(logger.error.call_args_list[0])


def test_a_stuck_disk_never_blocks(ended, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_probes.server.audit.logger", logger := Mock())
    os.mkfifo(tmp_path / "stuck")  # Opening it waits for a reader, and none comes.
    log = AuditLog(str(tmp_path / "stuck"), (dropped := []).append)
    for number in range(MAX_PENDING_LINES + 50):
        log.observe(ended(str(number)))
    assert sum(dropped) == 50
    log.close(timeout=0.1)
    assert sum(dropped) == MAX_PENDING_LINES + 50 and "stopping" in str(logger.error.call_args)


def test_prompts_stay_on_one_line_and_rotation_is_followed(tiny, ended, tmp_path):
    path, text = tmp_path / "audit.jsonl", 'a\n{"forged": 1}\x1b[2J\u2028'
    log = AuditLog(str(path), Mock(), tiny.reader.renderer)
    log.observe(ended("first", tiny.tokens(text)))
    assert [line["prompt"] for line in eventually(lambda: audit_lines(path))] == [text]
    path.rename(tmp_path / "old")
    log.observe(ended("second"))
    log.close()
    assert [line["request_id"] for line in audit_lines(path)] == ["second"] and path.stat().st_mode & 0o077 == 0


def test_a_line_with_its_prompt_names_the_response_probes_and_its_time(tiny, ended, tmp_path):
    log, request = AuditLog(str(tmp_path / "audit.jsonl"), Mock(), tiny.reader.renderer), ended("a")
    request.rules = request.call.policy.rules["base"]
    log.pending.append((1799062343.0625, request))
    log.close()
    [line] = audit_lines(tmp_path / "audit.jsonl")
    assert (line["response_probes"], line["time"]) == (["leak", "response_window"], "2027-01-04T11:32:23.062+00:00")
    assert line["tool_probes"] == ["tool_window"]


def test_a_rejected_body_of_any_depth_gets_its_line(tiny, ended, tmp_path):
    log, request, nested = AuditLog(str(tmp_path / "audit.jsonl"), Mock(), tiny.reader.renderer), ended("a"), []
    for _ in range(5000):
        nested = [nested]
    request.origin = Origin(0, messages=[{"role": "user", "content": "Hi", "extra": nested}])
    log.observe(request)
    log.close()
    assert [line["prompt"] for line in audit_lines(tmp_path / "audit.jsonl")] == ["Hi"]


def test_an_unwritable_path_stops_start_up(tmp_path):
    with pytest.raises(ValueError, match="cannot write the audit log"):
        AuditLog(str(tmp_path / "absent" / "audit.jsonl"), Mock())


@pytest.mark.matrix
@pytest.mark.parametrize("ending", ["sigterm", "engine death"])
def test_no_line_is_lost_when_the_server_ends(tiny, tmp_path, ending):
    path = tmp_path / "audit.jsonl"
    with Served.tiny(tiny, tiny.policy("draft"), "--audit-log", str(path), "--audit-prompts") as server:
        assert server.send("/v1/chat/completions", messages=user("Refused"), use_beam_search=True).status_code == 400
        streams = [
            server.chat("$prefix", stream=True, max_tokens=220, extra_body={"ignore_eos": True}) for _ in range(8)
        ]
        assert all(next(iter(stream)) for stream in streams)
        if ending == "sigterm":
            server.process.send_signal(signal.SIGTERM)
        else:
            children = psutil.Process(server.process.pid).children()
            next(child for child in children if "EngineCore" in " ".join(child.cmdline())).kill()
        server.process.wait(90)
    refused, *lines = audit_lines(path)
    assert (refused["action"], refused["prompt"], refused["messages"]) == ("error", "Refused", user("Refused"))
    assert [line["route"] for line in lines] == ["prefix"] * 8
    assert [example.messages for example in read_examples(path)] == [user("$prefix")] * 8
