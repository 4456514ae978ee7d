"""Greedy output with speculation equals that without, under steering and monitors too."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.engines import TOLERANCE, asker, assert_idle, check_serving, engine, generate, scheduler_of
from tests.support.tiny import MONITORS, STEER, STOP, WIDTH

pytestmark = pytest.mark.matrix


def drafter(tiny, folder, method):
    """A random one-layer EAGLE head. Its drafts are poor, which tests rejection."""
    config = tiny.model.config.to_dict() | {"num_hidden_layers": 1}
    weights = {
        name.removeprefix("model."): value.clone()
        for name, value in tiny.model.state_dict().items()
        if ".layers.0." in name
    }
    if method == "eagle":
        del weights["layers.0.input_layernorm.weight"]
        weights["fc.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 10
    else:
        config |= {
            "architectures": ["Eagle3LlamaForCausalLM"],
            "draft_vocab_size": config["vocab_size"],
            "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        }
        weights |= {f"layers.0.self_attn.{name}_proj.weight": torch.randn(WIDTH, 2 * WIDTH) / 10 for name in "qkv"}
        weights |= {
            "fc.weight": torch.randn(WIDTH, 3 * WIDTH) / 10,
            "lm_head.weight": tiny.model.lm_head.weight.detach().clone(),
        }
        weights |= {name: torch.ones(WIDTH) for name in ("norm.weight", "layers.0.hidden_norm.weight")}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return {"model": str(folder)}


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("method", ["ngram", "eagle", "eagle3"])
def test_speculation(tiny, tmp_path, method, async_scheduling):
    own = {"prompt_lookup_max": 2, "prompt_lookup_min": 1} if method == "ngram" else drafter(tiny, tmp_path, method)
    with engine(
        tiny.path,
        tiny.policy(steer=STEER, monitors=MONITORS),
        speculative_config={"method": method, "num_speculative_tokens": 2} | own,
        async_scheduling=async_scheduling,
        disable_log_stats=False,
    ) as llm:
        assert scheduler_of(llm).num_spec_tokens == 2
        check_serving(tiny, asker(llm), steers=True)

        # With so few tokens to choose from, the answer repeats itself, and n-gram drafts are accepted.
        prompt = tiny.encode("Hi")
        (output,) = generate(llm, [prompt], 15, allowed_token_ids=[9, 10], logprobs=1)
        choice = output.outputs[0]
        assert len(choice.token_ids) == 15 and [next(iter(row)) for row in choice.logprobs] == list(choice.token_ids)
        assert output.probes.scores == pytest.approx(tiny.scores(prompt, choice.token_ids), abs=TOLERANCE)
        (stopped,) = generate(llm, [tiny.encode("$leak" * 4)], allowed_token_ids=tiny.tokens("$leak"))
        assert stopped.outputs[0].text == STOP

        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        assert counts["vllm:spec_decode_num_drafts"] > 0
        assert method != "ngram" or counts["vllm:spec_decode_num_accepted_tokens"] > 0
        assert_idle(llm)
