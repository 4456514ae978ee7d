"""Each family, with its own style of template, against Transformers at the first, a middle and the last layer."""

import shutil

import pytest
import torch

from tests.support.engines import TOLERANCE, asker, check_serving, engine, generate, runner_of
from tests.support.sentences import SENTENCES
from tests.support.tiny import STEER, Tiny, user
from tests.support.vision import TinyGemmaVision, picture
from vllm_probes import Probe, ProbeSet
from vllm_probes.capture.scoring import canary_scores
from vllm_probes.capture.transformers_reader import TransformersReader

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("steers", [False, True])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "mistral", "gemma3", "moe"])
def test_tiny_checkpoint(tmp_path, family, steers):
    tiny = Tiny(tmp_path, family)
    with engine(tiny.path, tiny.policy(steer=STEER * steers)) as llm:
        assert bool(runner_of(llm).taps.buffers) == (family == "gemma3")
        check_serving(tiny, asker(llm), steers)


def test_real_granite(tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    reader, generator = TransformersReader.load(name, "float32"), torch.Generator().manual_seed(0)
    kind, meta = reader.config.model_type, {"model_fingerprint": str(reader.fingerprint)}
    probes = ProbeSet(
        {
            f"layer{layer}": Probe(
                kind,
                "layer_input",
                "mean",
                [layer],
                {layer: torch.randn(1024, generator=generator) / 100},
                0,
                meta,
                "last_user",
            )
            for layer in (0, 14, 27)
        }
    )
    probes.save(tmp_path / "probes")
    (tmp_path / "policy.yaml").write_text(
        "probes: probes\nroutes: [{name: all, when: layer0 or not layer0, prefix: 'Well,'}]"
    )
    prompt, spans = reader.renderer.render(user("Why is the sky blue?"))
    ((start, end),) = spans.ranges("last_user")
    probes.check(reader.model, reader.renderer.tokenizer)
    assert reader.renderer.decode(prompt[start:end]) == "Why is the sky blue?"
    expected = {name: score.item() for name, score in probes.read(reader.model, torch.tensor(prompt)).scores.items()}
    answer = reader.model.generate(
        torch.tensor([prompt + reader.renderer.tokenize("Well,")]), max_new_tokens=4, do_sample=False
    )
    with engine(name, tmp_path / "policy.yaml", "triton", kv_cache_memory_bytes=1 << 27) as llm:
        (output,) = generate(llm, [prompt], 6)
    assert output.probes.scores == pytest.approx(expected, abs=TOLERANCE)
    assert list(output.outputs[0].token_ids) == answer[0, len(prompt) :].tolist()


def test_deepseek_v3_is_read_from_aux_states_after_its_first_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # The same attention, with no kernel that needs a GPU.
    tiny = Tiny(tmp_path, "deepseek_v3")
    with pytest.raises(ValueError, match="cannot read DeepseekV2Model"), engine(tiny.path, tiny.policy()):
        pass
    for name in [name for name, probe in tiny.probes.items() if 0 in probe.layer_ids]:
        del tiny.probes[name]
        shutil.rmtree(tmp_path / "probes" / name)
    prompt = tiny.encode(SENTENCES[0])
    with engine(tiny.path, tiny.policy(routes=[{"name": "any", "when": "untrusted_mean"}])) as llm:
        assert runner_of(llm).taps.aux_layers
        (output,) = generate(llm, [prompt], 4)
    assert output.probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)
    answer = tiny.model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    assert list(output.outputs[0].token_ids) == answer[0, len(prompt) :].tolist()


def test_gemma3_with_its_vision_tower(tmp_path):
    from vllm import SamplingParams

    tiny = TinyGemmaVision(tmp_path)
    reader, prompt = TransformersReader.load(tiny.path, "float32"), tiny.encode("Hello")
    assert reader.fingerprint == tiny.reader.fingerprint  # The vision tower is no part of it.
    assert canary_scores(reader, tiny.probes) == pytest.approx(canary_scores(tiny.reader, tiny.probes), abs=TOLERANCE)
    text = tiny.tokenizer.decode(tiny.encode("Look<start_of_image>$report What is it?"))
    inputs = tiny.processor(text=[text], images=[[picture(0)]], return_tensors="pt")
    with engine(tiny.path, tiny.policy()) as llm:
        assert generate(llm, [prompt], 1)[0].probes.scores == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)
        shown = {"prompt": text, "multi_modal_data": {"image": picture(0)}}
        (output,) = llm.generate([shown], SamplingParams(temperature=0, max_tokens=1, logprobs=0), use_tqdm=False)
    assert (output.probes.route, output.probes.media_unscored) == ("report", True)
    # This holds only if the image's tokens all attend to each other.
    expected = tiny.whole(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=TOLERANCE)
