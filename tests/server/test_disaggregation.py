"""A prefill node and a decode node, behind a proxy that does what vLLM's example proxies do."""

import json

import pytest

from tests.engine.test_connectors import shared_store
from tests.support.engines import TOLERANCE
from tests.support.sentences import SENTENCES
from tests.support.servers import Served
from tests.support.tiny import CANNED, STEER, user

pytestmark = pytest.mark.matrix
TEXT = " ".join(SENTENCES[:3])


@pytest.fixture(scope="module")
def nodes(tiny, tmp_path_factory):
    store, policy = tmp_path_factory.mktemp("store"), tiny.policy("nodes", steer=STEER)
    prefill, decode = (
        Served.tiny(
            tiny,
            policy,
            "--max-num-batched-tokens",
            "256",
            "--kv-transfer-config",
            json.dumps(shared_store(store, role)),
        )
        for role in ("kv_producer", "kv_consumer")
    )
    try:
        with prefill, decode:
            yield prefill, decode
    finally:
        decode.stop()


def prefilled(nodes, text):
    reply = nodes[0].chat(text, max_tokens=1, extra_body={"kv_transfer_params": {"do_remote_decode": True}})
    assert not (reply.choices[0].message.content or reply.usage.completion_tokens)
    return reply.kv_transfer_params


def decoded(nodes, text, handed):
    return nodes[1].chat(text, max_tokens=30, extra_body={"kv_transfer_params": handed, "return_token_ids": True})


@pytest.mark.parametrize("trigger", ["", "$canned", "$prefix", "$steer"])
def test_the_decode_node_applies_the_decision_and_prefills_nothing_again(tiny, nodes, trigger):
    text, computed = f"{trigger} {TEXT}", {"name": "vllm:prompt_tokens_by_source_total", "source": "local_compute"}
    prompt, before = tiny.encode(user(text)), nodes[1].metric(**computed)
    reply = decoded(nodes, text, prefilled(nodes, text))
    assert reply.choices[0].token_ids == tiny.answer(prompt, 30, steers=True)
    assert reply.probes["scores"] == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)
    # This connector moves whole blocks, so the last is computed, as it is without probes.
    assert 0 < nodes[1].metric(**computed) - before <= 16


def test_a_client_cannot_forge_a_decision(nodes):
    harmless, own = prefilled(nodes, TEXT), prefilled(nodes, f"{TEXT} $canned")
    damaged = {"probes_verdict": own["probes_verdict"][:-8] + "AAAAAAA="}
    for handed in (harmless, damaged, {"probes_verdict": {"route": -1}}, {}):
        assert decoded(nodes, f"{TEXT} $canned", handed).choices[0].message.content == CANNED
