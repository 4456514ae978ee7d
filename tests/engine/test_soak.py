"""Mixed requests with random options and aborts, through a cache small enough to preempt."""

import random
from unittest.mock import patch

import pytest

from tests.support.engines import TOLERANCE, assert_idle, engine, generate, scheduler_of
from tests.support.sentences import SENTENCES
from tests.support.templates import TRIGGERS
from tests.support.tiny import CANNED, LONG, MONITORS, PREFIX, STEER, STOP


def random_options(rng, tiny):
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    options = [
        {"temperature": 1, "seed": rng.randrange(99)},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 30},
        {"logprobs": rng.randrange(4)},
        {"prompt_logprobs": 1},
        {"n": 2, "temperature": 1},
        {"stop": ["e", " a"]},
        {"min_tokens": 1, "ignore_eos": True},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
        {"logit_bias": {tiny.tokens("$leak")[0]: 5}, "temperature": 1},
        {"output_kind": RequestOutputKind.FINAL_ONLY},
    ]
    return {key: value for option in rng.sample(options, rng.randrange(4)) for key, value in option.items()}


@pytest.mark.matrix
@pytest.mark.parametrize("count", [150, 600])
def test_soak(tiny, count):
    from vllm import SamplingParams

    rng = random.Random(count)
    pool = [
        tiny.encode(
            " ".join([*rng.sample(SENTENCES[:6], rng.randrange(4)), *rng.sample(TRIGGERS[:6], rng.randrange(3)), "?"])
        )
        for _ in range(min(count // 6, 80))
    ]
    with engine(
        tiny.path,
        tiny.policy(steer=STEER, monitors=MONITORS),
        num_gpu_blocks_override=17,
        async_scheduling=True,
    ) as llm:
        solo = [generate(llm, [prompt], 1)[0].probes for prompt in pool]
        core, open_, sent, finished, idle_steps = llm.llm_engine, {}, 0, 0, 0
        with patch.object(scheduler_of(llm), "_preempt_request", wraps=scheduler_of(llm)._preempt_request) as preempt:
            while sent < count or open_:
                while sent < count and len(open_) < 12:
                    open_[str(sent)], sent = (index := rng.randrange(len(pool))), sent + 1
                    params = SamplingParams(
                        **{"temperature": 0, "max_tokens": rng.choice([1, 3, 8, 26])} | random_options(rng, tiny)
                    )
                    core.add_request(str(sent - 1), {"prompt_token_ids": pool[index]}, params)
                if rng.random() < 0.08:
                    core.abort_request([doomed := rng.choice(list(open_))])
                    del open_[doomed]
                outputs = core.step()
                idle_steps = 0 if outputs else idle_steps + 1
                assert idle_steps < 200, "stalled"
                for output in outputs:
                    expected, got = solo[open_[output.request_id]], output.probes
                    assert (got.route, got.steered, got.error) == (expected.route, expected.steered, None)
                    assert got.scores["last_user_mean_last"] == pytest.approx(
                        expected.scores["last_user_mean_last"], abs=TOLERANCE
                    )
                    for choice in output.outputs:
                        assert got.action != "respond" or choice.text in (CANNED, LONG)
                        assert got.action != "prefix" or choice.text.startswith(PREFIX)
                        assert "$leak" not in choice.text and choice.text.endswith(STOP) == (
                            choice.finish_reason == "content_filter"
                        )
                        assert choice.logprobs is None or len(choice.logprobs) == len(choice.token_ids)
                    if output.finished:
                        del open_[output.request_id]
                        finished += 1
        assert preempt.call_count > count / 100 and count * 0.6 < finished < count
        assert_idle(llm)
