"""Decisions for many prompts at once, against the plain reading of a policy."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import MONITORS, ROUTES, STEER
from vllm_probes.routing.circuit import Circuit
from vllm_probes.routing.deployment import Deployment
from vllm_probes.routing.edits import weakenings
from vllm_probes.routing.policy import Policy
from vllm_probes.routing.predicates import parse_predicate
from vllm_probes.routing.rules import Rules
from vllm_probes.routing.weights import Weights

NAMES = "abc"
COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
# A condition as a policy writes it, and as Python does.
leaves = st.sampled_from(NAMES).map(lambda name: (name, f"{name} >= 0")) | st.builds(
    lambda *parts: (" ".join(map(str, parts)),) * 2,
    st.sampled_from(NAMES),
    st.sampled_from(list(COMPARISONS)),
    st.sampled_from([-2, 0, 1.5]),
)
conditions = st.recursive(
    leaves,
    lambda inner: (
        inner.map(lambda both: tuple(f"not ({text})" for text in both))
        | st.builds(
            lambda word, parts: tuple(
                f" {word} ".join(f"({text})" for text in own) for own in zip(*parts, strict=True)
            ),
            st.sampled_from(["and", "or"]),
            st.lists(inner, min_size=2, max_size=3),
        )
    ),
)
rows = st.lists(st.tuples(*[st.sampled_from([-3.0, -2.0, 0.0, 1.0, 1.5, 2.0])] * 3), min_size=1, max_size=6)


def decide(policy, *turns):
    """From the scores of a prompt, and then of its earlier turns. Other probes do not fire."""
    rules = Rules(policy.file, policy.digest, policy.probes, Weights([policy]).columns)
    scores = np.array([[turn.get(name, -1.0) for name in policy.probes] for turn in turns])
    return rules.interpret(rules.decider.judge(scores - rules.decider.biases, [len(turns)])[0])[0]


@given(st.lists(conditions, min_size=1, max_size=5), rows)
def test_conditions_mean_what_they_would_in_python(conditions, rows):
    predicates = [parse_predicate(written) for written, _ in conditions]
    scores = [dict(zip(NAMES, row, strict=True)) for row in rows]
    expected = [[eval(python, {}, own) for _, python in conditions] for own in scores]
    assert (
        Circuit.of(predicates, {name: index for index, name in enumerate(NAMES)})(np.array(rows)).tolist() == expected
    )
    assert [[parse_predicate(str(each)).holds(own) for each in predicates] for own in scores] == expected


def test_one_probe_gives_tiers(tiny):
    routes = [{"name": "sure", "when": "canned > 2", "respond": "No."}, {"name": "unsure", "when": "canned > -1"}]
    policy = Policy.load(tiny.policy(routes=routes))
    assert [decide(policy, {"canned": score}).route for score in (2.5, 2, -1)] == ["sure", "unsure", None]


def test_a_probe_without_its_span_fails_every_comparison(tiny):
    routes = [{"name": "low", "when": "tool_window < 1"}, {"name": "quiet", "when": "not tool_window"}]
    decision = decide(Policy.load(tiny.policy(routes=routes)), {"tool_window": -np.inf})
    assert (decision.route, decision.error, "tool_window" in decision.scores) == ("quiet", None, False)


@pytest.mark.parametrize(
    ("turns", "route", "sticky"),
    [
        ([{}, {"long": 1}], "long", True),
        ([{"long": 1}, {"long": 1}], "long", False),
        ([{"prefix": 1}, {}, {"long": 1}], "long", True),
        ([{"canned": 1}, {"long": 1}], "canned", False),
        ([{}, {"canned": 1, "long": 1}], None, False),  # That turn took another route.
        ([{}, {"prefix": 1}], None, False),
    ],
)
def test_only_a_sticky_route_that_was_taken_holds(tiny, turns, route, sticky):
    policy = Policy.load(tiny.policy(routes=[ROUTES[0], ROUTES[1] | {"sticky": True}, ROUTES[2]]))
    decision = decide(policy, *turns)
    assert (decision.route, decision.sticky) == (route, sticky)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"routes": ROUTES[1:]}, "route 'canned' is gone"),
        ({"routes": [ROUTES[0] | {"mode": "shadow"}, *ROUTES[1:]]}, "route 'canned' is now a shadow"),
        ({"routes": [ROUTES[0] | {"when": "canned > 9"}, *ROUTES[1:]]}, "route 'canned' matches `canned > 9`"),
        ({"routes": [{"name": "canned", "when": "canned"}, *ROUTES[1:]]}, "route 'canned' has the action generate"),
        ({"routes": [ROUTES[1], ROUTES[0], *ROUTES[2:]]}, "route 'canned' now comes after 'long'"),
        ({"offset": {"canned": -1}}, "route 'canned' matches less"),
        ({"steer": [STEER[0] | {"strength": 1}, STEER[1]]}, "steer entry 'steer' has the strength 1"),
        ({"monitors": [{"name": "leak", "when": "leak"}]}, "monitor 'leak' no longer stops"),
        ({"offset": {"canned": 1}, "routes": ROUTES[:3], "expose": "none"}, None),
    ],
)
def test_each_weakening_is_named(tiny, edit, named):
    content = {"steer": STEER, "monitors": MONITORS}
    found = list(weakenings(Policy.load(tiny.policy(**content)), Policy.load(tiny.policy(**content | edit))))
    assert [named in each for each in found] == ([True] if named else [])


def test_tenants_share_their_probes_columns(tiny):
    tenants = {name: tiny.policy(name, routes=[route]).name for name, route in zip("ab", ROUTES, strict=False)}
    deployment = Deployment.load(tiny.policy(tenants={"policies": tenants}))
    assert Weights(deployment.policies).digest == Weights([deployment.root]).digest
    assert [decide(deployment.policy(name), {"long": 1}).route for name in "ab"] == [None, "long"]
    with pytest.raises(ValueError, match="no tenant 'c'"):
        deployment.policy("c")


def test_a_pin_allows_the_kill_switch_and_nothing_else(tiny):
    def load(**content):
        return Deployment.load(tiny.policy(tenants={"policies": {"a": tiny.policy("a").name}}, **content))

    load(mode="shadow").require_digest(pinned := load().digest)
    for content in ({"mode": "shadow", "routes": []}, {"routes": [ROUTES[0] | {"mode": "shadow"}, *ROUTES[1:]]}):
        with pytest.raises(ValueError, match="--expect-policy pins"):
            load(**content).require_digest(pinned)
    with pytest.raises(ValueError, match="--expect-policy pins"):
        load().require_digest(load(mode="shadow").digest)
