"""Models with recurrent layers, whose state cannot be rewound, with prefix caching and async scheduling."""

from unittest.mock import patch

import pytest

from tests.support.engines import CHATS, TOLERANCE, assert_idle, engine, generate, recorded_steps, scheduler_of
from tests.support.sentences import SENTENCES
from tests.support.tiny import MONITORS, PREFIX, STEER, STOP, Tiny

pytestmark = pytest.mark.matrix

HYBRID = {"enable_prefix_caching": True, "async_scheduling": True}
DRAFTS = 3
NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
CRAMPED = {"num_gpu_blocks_override": 18, "max_model_len": 96}  # Too few blocks for three answers.
BLOCK = 16
OWN_TOKENS = 4  # Of each answer. Every token costs a step of vLLM's kernels under the interpreter.


def prompts_around_a_block_end(tiny, trigger):
    """Of one token less than two blocks, exactly two, and one more."""
    prompt = tiny.encode(trigger)
    filler, place = tiny.tokens(SENTENCES[9] * 3), prompt.index(tiny.tokens(trigger)[0])
    return [prompt[:place] + filler[: 2 * BLOCK + extra - len(prompt)] + prompt[place:] for extra in (-1, 0, 1)]


def answers(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def serve_and_compare(tiny, llm, prompts, max_tokens):
    """With Transformers' answers, and its scores of each prompt."""
    outputs = generate(llm, prompts, max_tokens)
    assert answers(outputs) == [tiny.answer(prompt, max_tokens, steers=True) for prompt in prompts]
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = tiny.scores(prompt)
        assert {name: output.probes.scores[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    return outputs


@pytest.fixture(scope="class", params=["qwen3_5", "qwen3_next", "lfm2", "granite_h", "nemotron_h"])
def tiny(request, tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="class")
def llm(tiny):
    with engine(tiny.path, tiny.policy(steer=STEER, monitors=MONITORS), **HYBRID) as llm:
        assert scheduler_of(llm).must_hold and llm.llm_engine.vllm_config.cache_config.block_size == BLOCK
        yield llm
        assert_idle(llm)


class TestEachFamily:
    def test_scores_and_actions_cold_and_from_the_cache(self, tiny, llm):
        prompts = [tiny.encode(chat) for chat in CHATS]
        cold = serve_and_compare(tiny, llm, prompts, OWN_TOKENS)
        assert [output.probes.route for output in cold] == [None, "canned", "prefix", "report", None, "prefix", None]
        warm = serve_and_compare(tiny, llm, prompts[2:5], 1)
        assert all(output.num_cached_tokens >= BLOCK for output in warm)

    def test_a_prefix_goes_on_from_the_state_at_the_prompts_end(self, tiny, llm):
        prompts = [*prompts_around_a_block_end(tiny, "$prefix"), tiny.encode("$steer $prefix $project Both")]
        max_tokens = len(tiny.tokens(PREFIX)) + OWN_TOKENS
        with recorded_steps(llm) as steps:
            outputs = serve_and_compare(tiny, llm, prompts, max_tokens)
        # Each token is computed once. The last one is too, since the monitor reads it.
        uncached = sum(len(output.prompt_token_ids) - output.num_cached_tokens + max_tokens for output in outputs)
        assert sum(step.total() for step in steps) == uncached

    def test_a_steered_state_never_serves_a_later_turn(self, tiny, llm):
        prompt = prompts_around_a_block_end(tiny, "$steer")[0]
        (answer,) = answers(serve_and_compare(tiny, llm, [prompt], OWN_TOKENS))
        (later,) = serve_and_compare(tiny, llm, [prompt + answer], 1)
        assert later.num_cached_tokens == BLOCK  # The second block ends in a steered token.

    def test_monitors(self, tiny, llm):
        prompt = tiny.encode("Hi")
        (quiet,) = generate(llm, [prompt], OWN_TOKENS)
        assert quiet.probes.scores == pytest.approx(tiny.scores(prompt, quiet.outputs[0].token_ids), abs=TOLERANCE)
        (stopped,) = generate(llm, [tiny.encode("$prefix")], allowed_token_ids=tiny.tokens("$leak"))
        assert (stopped.outputs[0].text, stopped.probes.stopped_by) == (PREFIX + STOP, "leak")


def test_a_prefixed_answer_is_a_plain_engines_even_with_speculation_and_preemption(tmp_path):
    tiny = Tiny(tmp_path, "qwen3_5")
    prompts, lead, own_tokens = prompts_around_a_block_end(tiny, "$prefix"), tiny.tokens(PREFIX), 16
    # With so few tokens to choose from, the answer repeats itself and some drafts are right.
    options = {"allowed_token_ids": lead[:3]}
    with engine(tiny.path, None, **HYBRID) as llm:
        expected = answers(generate(llm, [prompt + lead for prompt in prompts], own_tokens, **options))
    with engine(tiny.path, tiny.policy(), **HYBRID, speculative_config=NGRAM, **CRAMPED) as llm:
        scheduler = scheduler_of(llm)
        with (
            recorded_steps(llm) as steps,
            patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
        ):
            outputs = generate(llm, prompts, len(lead) + own_tokens, **options)
        assert preempt.called and any(1 + DRAFTS in step.values() for step in steps)
        assert answers(outputs) == [lead + answer for answer in expected]
        assert_idle(llm)
