from unittest.mock import patch

import pytest

from tests.support.engines import (
    TOLERANCE,
    asker,
    assert_idle,
    check_serving,
    engine,
    generate,
    recorded_steps,
    scheduler_of,
)
from tests.support.sentences import SENTENCES
from tests.support.tiny import STEER


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def llm(request, tiny):
    idle = [
        STEER[0] | {"name": "idle", "when": "report", "strength": 0},
        STEER[0] | {"name": "shadow", "when": "report", "mode": "shadow"},
    ]
    with engine(
        tiny.path, tiny.policy(steer=STEER + idle), async_scheduling=request.param, num_gpu_blocks_override=21
    ) as llm:
        yield llm
        assert_idle(llm)


def test_a_mixed_batch_matches_activation_adapter(tiny, llm):
    check_serving(tiny, asker(llm), steers=True)


def test_only_tokens_after_the_first_change(tiny, llm):
    prompt = tiny.encode("$steer $project Hello")
    llm.reset_prefix_cache()
    with recorded_steps(llm) as steps:
        (output,) = generate(llm, [prompt], 8)
    steered, plain = list(output.outputs[0].token_ids), tiny.answer(prompt, 8)
    assert steered[0] == plain[0] and steered[1:] != plain[1:]
    assert output.probes.steered == ["steer", "project"]
    assert [step.total() for step in steps if step.total() > 1] == [len(prompt)]


def test_strength_zero_and_shadow_change_nothing(tiny, llm):
    prompt = tiny.encode("$report Hello")
    (output,) = generate(llm, [prompt], 12)
    assert list(output.outputs[0].token_ids) == tiny.answer(prompt, 12)
    assert (output.probes.steered, output.probes.shadow_steered) == (["idle"], ["shadow"])


@pytest.mark.parametrize("text", ["$steer Hi", "$steer $prefix " + SENTENCES[3]])
def test_steered_kv_never_serves_another_request(tiny, llm, text):
    (first,) = generate(llm, [tiny.encode(text)], 60, ignore_eos=True)
    prompt = first.prompt_token_ids + list(first.outputs[0].token_ids) + tiny.encode("More")
    (second,) = generate(llm, [prompt], 1)
    assert second.num_cached_tokens == len(first.prompt_token_ids) // 16 * 16
    assert second.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)


def test_steering_survives_preemption(tiny, llm):
    prompts = [tiny.encode(f"{['$steer', '$project $prefix', ''][index % 3]} {SENTENCES[index]}") for index in range(8)]
    scheduler, were_steered = scheduler_of(llm), []
    preempt = scheduler._preempt_request

    def note(request, *args, **kwargs):
        were_steered.append(request.request_id in scheduler.steered)
        return preempt(request, *args, **kwargs)

    with patch.object(scheduler, "_preempt_request", note):
        outputs = generate(llm, prompts, 36)
    assert any(were_steered)
    assert [list(output.outputs[0].token_ids) for output in outputs] == [
        tiny.answer(prompt, 36, steers=True) for prompt in prompts
    ]
