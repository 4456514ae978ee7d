import operator
import shutil
from functools import reduce

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.routing.test_decider import decide
from tests.support.tiny import ROUTES, STEER
from vllm_probes import Probe
from vllm_probes.request.monitor import MovingPeak
from vllm_probes.request.text import FramedText, Insert
from vllm_probes.routing.policy import Policy
from vllm_probes.routing.weights import Weights


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rotes: []", "unknown key 'rotes'; did you mean 'routes'"),
        ("routes: [{name: r, when: canned, responde: x}]", r"routes\[0\] \(in 'r'\): unknown key 'responde'"),
        (
            "routes: [{name: r, when: caned}]",
            r"routes\[0\].when \(in 'r'\): unknown probe 'caned'; did you mean 'canned'",
        ),
        ("routes: [{name: r, when: canned and}]", r"routes\[0\].when \(in 'r'\): expected a probe name"),
        ("routes: [{name: r, when: canned}, {name: r, when: long}]", "routes: duplicate entry name 'r'"),
        ("routes: [{name: r, when: canned, respond: ' '}]", r"routes\[0\].respond .*must not be empty"),
        ("routes: [{name: r, when: canned, respond: }]", "must not be empty"),
        ("routes: [{name: r, when: canned, respond: a, prefix: b}]", "not both"),
        ("routes: [{name: default, when: canned}]", "reserved"),
        ("routes: [{when: canned}]", r"routes\[0\].name: Field required"),
        ("routes: [{name: r, when: leak}]", "only a monitor"),
        ("routes: []\nroutes: []", "line 3: the key 'routes' is repeated"),
        ("routes: [", "line"),
        ("routes:", "'routes' must not be empty"),
        ("routes: [{name: r, when: canned, handoff: {url: 'ftp://a'}}]", "must be an address"),
        ("routes: [{name: r, when: canned, handoff: {url: 'http://me:secret@a'}}]", "no credentials"),
        ("routes: [{name: r, when: canned, respond: a, suffix: b}]", "not both"),
        ("routes: [{name: r, when: canned > long}]", "number"),
        ("routes: " + "[" * 5000, "not readable"),
        ("mode: !!python/name:os.system", "line 2"),
        ("monitors: [{name: m, when: canned}]", "--on response"),
        ("steer: [{name: s, when: canned, vectors: absent}]", "absent"),
        ("steer: [{name: s, when: canned, vectors: project.safetensors}]", "one vector a layer"),
        ("offset: {caned: 1}", "offset: unknown probe"),
        ("offset: {canned: .nan}", "offset.canned"),
        ("expose: all", "expose: Input should be"),
        ("adapters: {a: absent}", "does not exist"),
    ],
)
def test_a_bad_policy_gets_one_line_that_names_the_place(tiny, content, message):
    (path := tiny.folder / "bad.yaml").write_text(f"probes: probes\n{content}")
    with pytest.raises(ValueError, match=f"bad.yaml.*{message}") as caught:
        Policy.load(path)
    assert "\n" not in str(caught.value)


def test_the_digest_follows_meaning_not_layout(tiny, tmp_path):
    policy = Policy.load(tiny.policy(steer=STEER))
    shutil.copytree(tiny.folder, tmp_path / "elsewhere")
    moved = tmp_path / "elsewhere" / "policy.yaml"
    moved.write_bytes(("\ufeff# A comment\nmode: enforce\n" + moved.read_text()).replace("\n", "\r\n").encode())
    assert Policy.load(moved).digest == policy.digest

    edits = [{"mode": "shadow"}, {"routes": ROUTES[::-1]}, {"offset": {"canned": 1}}, {"expose": "none"}]
    edited = [Policy.load(tiny.policy(steer=STEER, **edit)) for edit in edits]
    probe = Probe.load(moved.parent / "probes" / "long")
    probe.bias += 1
    probe.save(moved.parent / "probes" / "long")
    edited.append(Policy.load(moved))
    assert len({each.digest for each in [policy, *edited]}) == 6 and {Weights([each]).digest for each in edited} == {
        Weights([policy]).digest
    }


def test_probes_from_the_hub(tiny, tmp_path, monkeypatch):
    # A snapshot in the client's own cache, at a pinned commit, with the network off.
    shutil.copytree(tiny.folder / "probes", tmp_path / "models--org--repo" / "snapshots" / ("a" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (
        Policy.load(tiny.policy("hub", probes=f"hf://org/repo@{'a' * 40}")).digest == Policy.load(tiny.policy()).digest
    )
    # A branch that moves while the server runs.
    (refs := tmp_path / "models--org--repo" / "refs").mkdir()
    (refs / "main").write_text("a" * 40)
    before = Policy.load(tiny.policy("hub", probes="hf://org/repo"))
    (refs / "main").write_text("b" * 40)
    assert Policy.load(before.path).folders == before.folders
    for place, message in (("hf://org/absent@main", "cannot download"), ("hf://org", "expected hf://")):
        with pytest.raises(ValueError, match=message):
            Policy.load(tiny.policy("hub", probes=place))


@pytest.mark.parametrize(
    ("content", "broken", "action"),
    [
        ({}, "canned", "error"),
        ({"mode": "shadow"}, "canned", "generate"),
        ({"routes": [ROUTES[0] | {"mode": "shadow"}, ROUTES[2]]}, "canned", "prefix"),
        ({"routes": [ROUTES[0] | {"mode": "shadow"}, ROUTES[2]]}, "prefix", "error"),
    ],
)
def test_a_nan_fails_a_request_only_where_something_is_enforced(tiny, content, broken, action):
    decision = decide(Policy.load(tiny.policy(**content)), dict.fromkeys(tiny.probes, 5.0) | {broken: np.nan})
    assert (decision.action, decision.error, broken in decision.scores) == (
        action,
        "a probe score is not finite",
        False,
    )


@given(st.lists(st.tuples(*[st.sampled_from(["", "a", "bc"])] * 3), min_size=1, max_size=4))
def test_joining_framed_texts_loses_nothing(parts):
    texts = [FramedText(Insert(lead), own, Insert(trail)) for lead, own, trail in parts]
    assert reduce(operator.add, texts, "") == "".join(map("".join, parts))


@given(st.lists(st.floats(-50, 50, width=32), min_size=1, max_size=40), st.integers(1, 9))
def test_a_monitors_running_score_equals_the_offline_one(values, window):
    probe = Probe("m", "layer_input", "window", [0], {0: [1]}, 0, {}, "response", window, -2)
    peak = MovingPeak(probe)
    assert [peak.push(value) for value in values][-1] == pytest.approx(
        probe.score_hidden({0: torch.tensor(values)[None, :, None]}).item(), abs=1e-4
    )
