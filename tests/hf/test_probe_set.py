import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.engines import CHATS
from vllm_probes import Probe, ProbeSet
from vllm_probes.hf.inputs import pad_left


@pytest.fixture
def probes(tiny):
    return ProbeSet(
        {
            name: probe
            for name, probe in tiny.probes.items()
            if probe.span != "response" and probe.location == "layer_input"
        }
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_reads_equal_offline_scores(tiny, probes, side):
    prompts = [tiny.encode(chat) for chat in CHATS]
    batch = tiny.tokenizer.pad({"input_ids": prompts}, padding_side=side, return_tensors="pt")
    readings = probes.read(tiny.model, batch["input_ids"], batch["attention_mask"])
    assert readings is probes.latest and readings.decisions["canned"].tolist() == [False, True] + [False] * 5
    for row, prompt in enumerate(prompts):
        expected = tiny.scores(prompt)
        assert {name: score[row].item() for name, score in readings.scores.items()} == pytest.approx(
            {name: expected.get(name, -torch.inf) for name in probes.names}, abs=1e-4
        )


def test_locations_follow_transformers_hidden_states(tiny):
    prompt, before_norm = torch.tensor([tiny.encode("Hello")]), []
    with tiny.model.model.norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0])):
        hidden = tiny.model(prompt, output_hidden_states=True).hidden_states
    for location, layer, states in (
        ("layer_input", 0, hidden[0]),
        ("layer_output", 1, hidden[2]),
        ("layer_output", 3, before_norm[0]),
    ):
        probe = Probe("llama", location, "mean", [layer], {layer: torch.randn(64)}, 1)
        torch.testing.assert_close(
            ProbeSet({"p": probe}).read(tiny.model, prompt[0]).scores["p"],
            probe.score_hidden({layer: states}),
            atol=1e-4,
            rtol=0,
        )


def test_left_padding_does_not_shift_absolute_positions():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=20))
    probes = ProbeSet({"p": Probe("gpt2", "layer_input", "last", [1], {1: torch.randn(16)}, 0)})
    padded = probes.read(model, *pad_left([torch.arange(3), torch.arange(9)], 0)).scores["p"][0]
    assert padded.item() == pytest.approx(probes.read(model, torch.arange(3)).scores["p"].item(), abs=1e-5)
    assert model.training  # Reading switched dropout off, and back on.


def test_hooks_go_even_after_a_failed_pass(tiny, probes):
    before = [dict(layer._forward_pre_hooks) for layer in tiny.model.model.layers]
    with pytest.raises(IndexError):
        probes.read(tiny.model, torch.tensor([10**6]))
    assert [dict(layer._forward_pre_hooks) for layer in tiny.model.model.layers] == before


def test_threads_do_not_see_each_others_reads(tiny, probes):
    def read(text):
        return all(
            probes.read(tiny.model, torch.tensor(tiny.encode(text))) is probes.latest
            and probes.latest.decisions["canned"] == ("$" in text)
            for _ in range(10)
        )

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(read, ["$canned", "A longer, harmless text"]))


def test_read_checks_provenance_and_rendering(tiny, probes):
    other, prompt = copy.deepcopy(tiny.model), torch.tensor(tiny.encode("Hi"))
    other.model.layers[0].mlp.up_proj.weight.data += 0.01
    with pytest.raises(ValueError, match="differs in weights"):
        probes.read(other, prompt)
    probes.read(other, prompt, allow_model_mismatch=True)
    with pytest.warns(match="lacks the chat template"):
        probes.read(tiny.model, torch.tensor(tiny.tokens("Hi")))
    plain = Probe("llama", "layer_input", "last", [1], {1: torch.ones(64)}, 0)
    with pytest.warns(match="AISteer360"):
        ProbeSet({"p": replace(plain, meta={"model_fingerprint": "0123456789abcdef"})}).read(tiny.model, prompt)
    for changes, message in (
        ({"model_type": "gpt2"}, "model_type"),
        ({"weights": {1: torch.ones(8)}}, "width"),
        ({"layer_ids": [4], "weights": {4: torch.ones(64)}}, "out of range"),
    ):
        with pytest.raises(ValueError, match=message):
            ProbeSet({"p": replace(plain, **changes)}).read(tiny.model, prompt, allow_model_mismatch=True)


@pytest.mark.parametrize(
    "changes", [{"model_type": "gpt2"}, {"location": "layer_output"}, {"meta": {"model_fingerprint": "other"}}]
)
def test_sets_refuse_mixtures(tiny, changes):
    with pytest.raises(ValueError, match="must share one"):
        ProbeSet({"a": tiny.probes["canned"], "b": replace(tiny.probes["canned"], **changes)})


def test_sets_save_and_load(tiny, probes, tmp_path):
    probes.save(tmp_path)
    prompt = torch.tensor(tiny.encode("Hi"))
    torch.testing.assert_close(
        ProbeSet.load(tmp_path).read(tiny.model, prompt).scores, probes.read(tiny.model, prompt).scores
    )
