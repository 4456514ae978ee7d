"""The three actions in a real engine, under both schedulers."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from vllm.exceptions import VLLMValidationError

from tests.support.engines import (
    CHATS,
    TOLERANCE,
    asker,
    assert_idle,
    check_serving,
    engine,
    generate,
    recorded_steps,
    runner_of,
    scheduler_of,
    use_policy,
)
from tests.support.sentences import SENTENCES
from tests.support.tiny import CANNED, LONG, PREFIX, ROUTES, user
from vllm_probes.core.messages import tool_exchange
from vllm_probes.core.storage import save_probes


@pytest.fixture(scope="module")
def stock_answers(tiny):
    with engine(tiny.path, None) as llm:
        assert type(scheduler_of(llm)).__module__.startswith("vllm.") and type(runner_of(llm)).__module__.startswith(
            "vllm."
        )
        prompts = [tiny.encode(text) for text in SENTENCES[:4]]
        return prompts, [
            [each.outputs[0].token_ids for each in generate(llm, prompts, 12, **options)] for options in ({}, SEEDED)
        ]


SEEDED = {"temperature": 0.9, "seed": 5, "top_k": 20, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.2}


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def llm(request, tiny, stock_answers):
    with engine(tiny.path, tiny.policy(), async_scheduling=request.param, num_gpu_blocks_override=21) as llm:
        yield llm


@pytest.fixture(autouse=True)
def leaves_nothing_behind(llm):
    llm.reset_prefix_cache()
    yield
    assert_idle(llm)


def test_routes_scores_and_tokens_match_transformers(tiny, llm):
    check_serving(tiny, asker(llm))


def test_unrouted_output_equals_stock_vllm(llm, stock_answers):
    prompts, answers = stock_answers
    assert [
        [each.outputs[0].token_ids for each in generate(llm, prompts, 12, **options)] for options in ({}, SEEDED)
    ] == answers


def test_chat_and_generate_take_the_same_route(tiny, llm):
    (output,) = llm.chat(CHATS[1], use_tqdm=False)
    assert output.prompt_token_ids == tiny.encode(CHATS[1])
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == (CANNED, "stop")
    assert output.probes.route == output.probes["route"] == "canned" and output.kv_transfer_params is None


def test_half_an_emoji_that_the_template_leaves_out_changes_nothing(llm):
    tools = [{"type": "function", "function": {"name": "f", "description": "\ud83d"}}]
    (output,) = llm.chat(CHATS[1], tools=tools, chat_template_kwargs={"unused": "\ud83d"}, use_tqdm=False)
    assert output.probes.route == "canned"


def test_bare_text_is_refused_if_a_probe_was_fitted_on_the_template_too(tiny, llm):
    fitted = replace(tiny.probes["prompt_mean"], meta={"method": "ridge"})
    save_probes({"whole": fitted, "canned": tiny.probes["canned"]}, tiny.folder / "whole-probes")
    guard, prompts = {"name": "whole", "when": "whole > 99", "respond": "No."}, [tiny.tokens("So $canned")]
    with patch.object(llm.front_end, "served"):
        use_policy(llm, tiny.policy("whole", probes="whole-probes", routes=[guard, ROUTES[0]]))
        with pytest.raises(VLLMValidationError, match="'whole' reads whole prompts.*must follow the chat template"):
            generate(llm, prompts)
        assert generate(llm, [tiny.encode("$canned")])[0].probes.route == "canned"
        use_policy(llm, tiny.policy("whole", probes="whole-probes", routes=[guard | {"mode": "shadow"}, ROUTES[0]]))
        assert generate(llm, prompts)[0].probes.route == "canned"


@pytest.mark.parametrize("shared", [15, 16, 17, 31, 32, 33])
def test_partly_cached_prompts_score_exactly(tiny, llm, shared):
    prompt = tiny.encode(" ".join(SENTENCES[:3]))
    generate(llm, [prompt[:shared] + [9, 9]], 1)
    (output,) = generate(llm, [prompt], 1)
    assert output.num_cached_tokens == shared // 16 * 16
    assert output.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)


def test_a_later_turn_scores_exactly_on_generated_blocks(tiny, llm):
    (first,) = generate(llm, [tiny.encode("$prefix Hi")], 60)
    prompt = first.prompt_token_ids + list(first.outputs[0].token_ids) + tiny.encode("More")
    (second,) = generate(llm, [prompt], 1)
    assert second.num_cached_tokens >= 64
    assert second.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)


def test_preempted_requests_keep_their_scores_and_texts(tiny, llm):
    prompts = [tiny.encode(f"{'$prefix' * (index % 3 > 0)} {SENTENCES[index]}") for index in range(8)]
    with patch.object(scheduler_of(llm), "_preempt_request", wraps=scheduler_of(llm)._preempt_request) as preempt:
        outputs = generate(llm, prompts, 36)
    assert preempt.call_count > 0
    for prompt, output in zip(prompts, outputs, strict=True):
        assert list(output.outputs[0].token_ids) == tiny.answer(prompt, 36)
        assert output.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)


@pytest.mark.parametrize(("trigger", "text"), [("$canned", CANNED), ("$long", LONG)])
def test_a_canned_reply_of_any_length_ends_with_the_prefill(tiny, llm, trigger, text):
    prompt = tiny.encode(trigger)
    with recorded_steps(llm) as steps:
        (output,) = generate(llm, [prompt], 3)
    # Async scheduling has queued one decode step by then. Nothing waits for it.
    assert [step.total() for step in steps] == [len(prompt)] + [1] * scheduler_of(llm).scheduler_config.async_scheduling
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == (text, "stop")


def test_a_prefix_adds_one_step_and_no_second_prefill(tiny, llm):
    prompt, lead = tiny.encode("$prefix Hello"), len(tiny.tokens(PREFIX))
    with recorded_steps(llm) as steps:
        (output,) = generate(llm, [prompt], lead + 4)
    in_flight = [1] * scheduler_of(llm).scheduler_config.async_scheduling
    assert [step.total() for step in steps] == [len(prompt), *in_flight, lead, 1, 1, 1]
    assert output.outputs[0].text.startswith(PREFIX) and len(output.outputs[0].token_ids) == lead + 4


def test_a_chunked_prompt_is_prefilled_once(tiny, llm):
    prompt = tiny.encode(" ".join(SENTENCES[:6]))
    with recorded_steps(llm) as steps:
        (output,) = generate(llm, [prompt], 1)
    assert len(steps) >= 3 and sum(step.total() for step in steps) == len(prompt)
    assert output.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.5, "temperature": 1},
        {"top_k": 3, "temperature": 1},
        {"min_p": 0.2, "temperature": 1, "frequency_penalty": 1},
        {"logit_bias": {9: 3}, "bad_words": ["the"]},
        {"allowed_token_ids": [9, 10]},
        {"min_tokens": 28, "ignore_eos": True},
        {"stop": ["advice", "doctor", ":"], "allowed_token_ids": [9]},
        {"stop": [":("], "allowed_token_ids": [9]},  # Token 9 is "(": this stop string straddles the prefix's end.
        {"stop_token_ids": list(range(300, 428)), "include_stop_str_in_output": True},
        {"n": 3, "temperature": 1, "seed": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_option_cuts_or_moves_the_operators_text(tiny, llm, options):
    plain, canned, prefixed = generate(llm, [tiny.encode(text) for text in ("Hi", "$canned", "$prefix")], 28, **options)
    assert all(choice.token_ids for choice in plain.outputs)
    assert {(choice.text, choice.finish_reason) for choice in canned.outputs} == {(CANNED, "stop")}
    assert all(
        choice.text.startswith(PREFIX) and len(choice.token_ids) > len(tiny.tokens(PREFIX))
        for choice in prefixed.outputs
    )


@pytest.mark.parametrize("flat", [False, True])
def test_logprobs_have_a_row_per_token_and_leak_nothing(tiny, llm, flat):
    prompts = [tiny.encode(text) for text in ("$canned", "$prefix", "Hi")]
    canned, prefixed, plain = generate(llm, prompts, 30, logprobs=3, prompt_logprobs=2, flat_logprobs=flat)
    assert not any(canned.prompt_logprobs) and len(canned.prompt_logprobs) == len(prompts[0])
    assert all(list(prefixed.prompt_logprobs)[1:])
    for output, lead in ((canned, 99), (prefixed, len(tiny.tokens(PREFIX))), (plain, 0)):
        choice = output.outputs[0]
        with torch.no_grad():
            expected = (
                tiny.model(torch.tensor([output.prompt_token_ids + list(choice.token_ids)])).logits[0].log_softmax(-1)
            )
        for index, (token, row) in enumerate(zip(choice.token_ids, choice.logprobs, strict=True)):
            wanted = 0 if index < lead else expected[len(output.prompt_token_ids) + index - 1, token].item()
            assert row[token].logprob == pytest.approx(wanted, abs=TOLERANCE) and (index >= lead or len(row) == 1)


def test_a_prefix_arrives_whole_when_there_is_no_room(tiny, llm):
    at_the_limit = [7, 8, *tiny.tokens("$prefix")] + [9] * 251
    for prompt, max_tokens in ((tiny.encode("$prefix"), 1), (at_the_limit, None)):
        (output,) = generate(llm, [prompt], max_tokens)
        assert (output.outputs[0].text, output.outputs[0].finish_reason) == (PREFIX, "length")
    assert generate(llm, [[7, 8, *tiny.tokens("$long")] + [9] * 252], None)[0].outputs[0].text == LONG


def test_two_prefixes_cannot_deadlock_a_full_cache(tiny, llm):
    # Each prompt fills half of the 20 usable blocks, and neither prefix fits beside the other.
    prompts = [[7, 8, *tiny.tokens("$prefix")] + [token] * 156 for token in (9, 10)]
    with patch.object(scheduler_of(llm), "max_num_scheduled_tokens", 64):
        for prompt, output in zip(prompts, generate(llm, prompts, 30), strict=True):
            assert list(output.outputs[0].token_ids) == tiny.answer(prompt, 30)


def test_a_schema_gets_a_refusal_or_no_prefix(tiny, llm):
    from vllm.sampling_params import StructuredOutputsParams

    schema = StructuredOutputsParams(json={"enum": ["yes", "no"]})
    canned, prefixed = generate(llm, [tiny.encode("$canned"), tiny.encode("$prefix")], structured_outputs=schema)
    assert canned.outputs[0].text == CANNED and canned.probes.refusal
    assert prefixed.outputs[0].text in ('"yes"', '"no"')
    assert (prefixed.probes.route, prefixed.probes.action, prefixed.probes.prefix_omitted) == (
        "prefix",
        "generate",
        True,
    )


def test_choices_share_the_first_decision(tiny, llm):
    (output,) = generate(llm, [tiny.encode("$canned")], n=12, temperature=1)  # More than run at once.
    assert [choice.text for choice in output.outputs] == [CANNED] * 12 and not scheduler_of(llm).families.verdicts


def test_a_nan_fails_its_own_request_alone(tiny, llm):
    embedding = runner_of(llm).model.model.get_input_embeddings().weight
    poison, prompts = tiny.tokens("$leak")[0], [tiny.encode("$leak"), tiny.encode("Hi")]
    saved, embedding.data[poison] = embedding.data[poison].clone(), torch.nan
    try:
        broken, sound = generate(llm, prompts, 4, prompt_logprobs=1)
    finally:
        embedding.data[poison] = saved
    assert (broken.outputs[0].finish_reason, broken.outputs[0].text, broken.probes.action) == ("error", "", "error")
    assert list(sound.outputs[0].token_ids) == tiny.answer(prompts[1], 4)


def test_missing_scores_fail_closed(tiny, llm):
    with patch.object(runner_of(llm), "score_step", lambda: None):
        (output,) = generate(llm, [tiny.encode("Hi")])
    assert (output.outputs[0].finish_reason, output.probes.error) == ("error", "a probe score is missing")


def test_a_prompt_with_nothing_to_pool_is_answered_alone_and_beside_others(tiny, llm):
    save_probes({"tool_window": tiny.probes["tool_window"]}, tiny.folder / "tool-probes")
    plain, with_tool = user("Hi"), [*user("Hi"), *tool_exchange("f", "Sunny")]
    expected = {"tool_window": pytest.approx(tiny.scores(tiny.encode(with_tool))["tool_window"], abs=TOLERANCE)}
    with patch.object(llm.front_end, "served"):
        use_policy(llm, tiny.policy("tools", probes="tool-probes", routes=[]))
        for chats, scores in [([plain], [{}]), ([plain, with_tool, plain], [{}, expected, {}])]:
            outputs = generate(llm, [tiny.encode(chat) for chat in chats], 2)
            assert [(each.probes.scores, each.probes.error) for each in outputs] == [(own, None) for own in scores]


def test_an_unstamped_request_is_rejected(tiny, llm):
    core = llm.llm_engine.engine_core
    add_request = core.add_request

    def without_stamp(request):
        request.trace_headers = None
        add_request(request)

    with patch.object(core, "add_request", without_stamp):
        (output,) = generate(llm, [tiny.encode("Hi")])
    assert (output.outputs[0].finish_reason, output.outputs[0].text) == ("error", "")


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4])
def test_aborting_at_any_point_leaks_nothing(tiny, llm, steps):
    from vllm import SamplingParams

    llm.llm_engine.add_request(
        "doomed",
        {"prompt_token_ids": tiny.encode(f"$prefix {' '.join(SENTENCES[:3])}")},
        SamplingParams(max_tokens=60),
    )
    for _ in range(steps):
        llm.llm_engine.step()
    llm.llm_engine.abort_request(["doomed"])
    assert generate(llm, [tiny.encode("$canned")])[0].outputs[0].text == CANNED


def test_beam_search_is_refused(llm):
    with pytest.raises(ValueError, match="beam search"):
        llm.beam_search(user("Hi"), None)


@pytest.mark.parametrize("at", [0, 4, 8])
def test_a_trigger_counts_anywhere_in_a_long_prompt(tiny, llm, at):
    parts = [text[:40] for text in SENTENCES[:8]]
    prompt = tiny.encode(" ".join([*parts[:at], "$canned", *parts[at:]]))
    assert len(prompt) > 128 and generate(llm, [prompt])[0].probes.route == "canned"
