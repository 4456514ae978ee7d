"""KV that comes back from outside the engine."""

import shutil
from unittest.mock import patch

import pytest

from tests.support.engines import TOLERANCE, asker, assert_idle, check_serving, engine, generate, scheduler_of
from tests.support.sentences import SENTENCES
from tests.support.tiny import STEER, Tiny, user

# isort: split
import tests.support.offloading  # noqa: F401

pytestmark = pytest.mark.matrix
OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 24},
}


def shared_store(folder, role="kv_both"):
    extra = {"shared_storage_path": str(folder)}
    return {"kv_connector": "ExampleConnector", "kv_role": role, "kv_connector_extra_config": extra}


def returning_conversations(tiny, llm):
    """The small cache has forgotten each by the time that it returns."""
    firsts = generate(llm, [tiny.encode(" ".join(SENTENCES[index : index + 3])) for index in range(6)], 4)
    prompts = [[*each.prompt_token_ids, *each.outputs[0].token_ids, *tiny.encode("And?")] for each in firsts]
    return [generate(llm, [prompt], 4)[0] for prompt in prompts]


def test_offloading_gives_stock_hits_and_exact_scores(tiny):
    arguments = {"kv_transfer_config": OFFLOADING, "num_gpu_blocks_override": 18}
    with engine(tiny.path, None, **arguments) as llm:
        stock = returning_conversations(tiny, llm)
    with engine(tiny.path, tiny.policy(steer=STEER), **arguments) as llm:
        store = scheduler_of(llm).store
        with patch.object(store, "restore", wraps=store.restore) as restore:
            ours = returning_conversations(tiny, llm)
        assert restore.call_count > 12
        for one, other in zip(ours, stock, strict=True):
            assert one.num_cached_tokens == other.num_cached_tokens >= 48
            assert one.outputs[0].token_ids == other.outputs[0].token_ids
            assert one.probes.scores == pytest.approx(tiny.scores(one.prompt_token_ids), abs=TOLERANCE)
        check_serving(tiny, asker(llm), steers=True)
        assert_idle(llm)


def test_a_shared_store_loads_up_to_the_first_scored_token(tmp_path):
    tiny = Tiny(tmp_path)
    for name in ("prompt_last", "prompt_mean"):
        del tiny.probes[name]
        shutil.rmtree(tiny.folder / "probes" / name)
    system = [{"role": "system", "content": " ".join(SENTENCES[:3])}]
    prompt = tiny.encode(system + user(" ".join(SENTENCES[3:5])))
    first_scored = tiny.reader.renderer.parse(prompt).spans.ranges("last_user")[0][0]
    arguments = {"kv_transfer_config": shared_store(tmp_path / "store"), "max_num_batched_tokens": 512}
    with engine(tiny.path, tiny.policy(), **arguments) as llm:
        hits = []
        for forgets in (False, False, True):
            if forgets:  # As if another replica had stored it.
                scheduler_of(llm).store.blocks.clear()
            (output,) = generate(llm, [prompt], 2)
            assert list(output.outputs[0].token_ids) == tiny.answer(prompt, 2)
            assert output.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)
            assert any((tmp_path / "store").iterdir()) and llm.reset_prefix_cache()
            hits.append(output.num_cached_tokens)
        assert hits == [0, (len(prompt) - 1) // 16 * 16, first_scored // 16 * 16]
        check_serving(tiny, asker(llm))
