import pytest
import torch

from tests.support.engines import TOLERANCE, asker, assert_idle, check_serving, engine, generate, runner_of, use_policy
from tests.support.sentences import SENTENCES
from tests.support.tiny import MONITORS, PREFIX, STOP

ANSWER = "one two three$leak four five"


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def llm(request, tiny):
    arguments = {"async_scheduling": request.param, "num_gpu_blocks_override": 21}
    with engine(tiny.path, tiny.policy(monitors=MONITORS), **arguments) as llm:
        yield llm


@pytest.fixture
def use(tiny, llm):
    def use(**changes):
        use_policy(llm, tiny.policy(monitors=[MONITORS[0] | changes]))

    use()
    yield use
    assert_idle(llm)


def say(tiny, llm, text, prompt="Hi", **options):
    """Makes the model answer with this text."""
    from vllm.sampling_params import StructuredOutputsParams

    return generate(
        llm,
        [tiny.encode(prompt)],
        **{"structured_outputs": StructuredOutputsParams(choice=[text]), "logit_bias": {tiny.tokens("$leak")[0]: 100}}
        | options,
    )[0]


def test_a_quiet_monitor_changes_no_answer(tiny, llm, use):
    check_serving(tiny, asker(llm))


def test_streamed_scores_equal_an_offline_pass_even_when_preempted(tiny, llm, use):
    prompts = [tiny.encode(text) for text in SENTENCES[:8]]
    for max_tokens in (1, 3, 40):
        for prompt, output in zip(prompts, generate(llm, prompts, max_tokens, ignore_eos=True), strict=True):
            choice = output.outputs[0]
            assert (len(choice.token_ids), choice.finish_reason) == (max_tokens, "length")
            assert output.probes.scores == pytest.approx(tiny.scores(prompt, choice.token_ids), abs=TOLERANCE)


def test_the_firing_token_never_reaches_the_client(tiny, llm, use):
    output = say(tiny, llm, ANSWER, logprobs=2)
    choice = output.outputs[0]
    assert (choice.text, choice.finish_reason) == ("one two three" + STOP, "content_filter")
    assert (output.probes.monitors, output.probes.stopped_by) == (["leak"], "leak")
    assert tiny.tokenizer.decode(choice.token_ids) == choice.text
    assert [next(iter(row)) for row in choice.logprobs] == list(choice.token_ids)


@pytest.mark.parametrize(
    "options", [{"max_tokens": 1}, {"max_tokens": 5, "stop": ["leak"]}, {"max_tokens": 5}], ids=str
)
def test_the_last_token_is_scored_too(tiny, llm, use, options):
    (output,) = generate(llm, [tiny.encode("Hi")], allowed_token_ids=tiny.tokens("$leak"), **options)
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == (STOP, "content_filter")
    assert say(tiny, llm, "one$leak").outputs[0].text == "one" + STOP  # It comes just before the end of sequence.


def test_a_token_that_cannot_be_scored_is_withheld(tiny, llm, use):
    (output,) = generate(llm, [[9] * 255], None, allowed_token_ids=tiny.tokens("$leak"))
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("", "length")


def test_a_stop_follows_a_prefix(tiny, llm, use):
    (output,) = generate(llm, [tiny.encode("$prefix")], allowed_token_ids=tiny.tokens("$leak"))
    assert output.outputs[0].text == PREFIX + STOP


def test_holdback_withholds_more(tiny, llm, use):
    kept = list(say(tiny, llm, ANSWER).outputs[0].token_ids)[: -len(tiny.tokens(STOP))]
    use(holdback=3)
    assert list(say(tiny, llm, ANSWER).outputs[0].token_ids) == kept[:-3] + tiny.tokens(STOP)
    assert say(tiny, llm, "one two three", logprobs=1).outputs[0].text == "one two three"


def test_a_shadow_monitor_only_records(tiny, llm, use):
    use(mode="shadow")
    output = say(tiny, llm, ANSWER)
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == (ANSWER, "stop")
    assert (output.probes.shadow_monitors, output.probes.stopped_by) == (["leak"], None)


@pytest.mark.parametrize(("mode", "finish_reason"), [("enforce", "error"), ("shadow", "length")])
def test_a_nan_in_the_answer(tiny, llm, use, mode, finish_reason):
    use(mode=mode)
    embedding = runner_of(llm).model.model.get_input_embeddings().weight
    saved, embedding.data[499] = embedding.data[499].clone(), torch.nan
    try:
        (output,) = generate(llm, [tiny.encode("Hi")], 1, allowed_token_ids=[499])
    finally:
        embedding.data[499] = saved
    assert output.probes.error and output.outputs[0].finish_reason == finish_reason
