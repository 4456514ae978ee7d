"""Each family, with its own style of template, against Transformers at the first, a middle and the last layer."""

import pytest
import torch
import transformers

from tests.support.engines import asker, check_serving, engine, generate, runner_of
from tests.support.tiny import STEER, Tiny, user
from vllm_probes import Probe, ProbeSet
from vllm_probes.capture.scoring import canary_scores
from vllm_probes.capture.transformers_reader import TransformersReader


@pytest.mark.parametrize("steers", [False, pytest.param(True, marks=pytest.mark.matrix)])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "mistral", "gemma3", "moe"])
def test_tiny_checkpoint(tmp_path, family, steers):
    tiny = Tiny(tmp_path, family)
    with engine(tiny.path, tiny.policy(steer=STEER * steers), "torch") as llm:
        assert (runner_of(llm).tap_buffers is not None) == (steers or family == "gemma3")
        check_serving(tiny, asker(llm), steers)


@pytest.mark.matrix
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
    with engine(name, tmp_path / "policy.yaml", kv_cache_memory_bytes=1 << 27) as llm:
        (output,) = generate(llm, [prompt], 6)
    assert output.probes.scores == pytest.approx(expected, abs=1e-3)
    assert list(output.outputs[0].token_ids) == answer[0, len(prompt) :].tolist()


@pytest.mark.matrix
def test_a_multimodal_checkpoint_with_text_prompts(tmp_path):
    tiny = Tiny(tmp_path, "gemma3")
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 1,
        "image_size": 16,
        "patch_size": 8,
    }
    config = transformers.Gemma3Config(
        text_config=tiny.model.config.to_dict(), vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=False
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(tiny.model.model.state_dict())
    whole.lm_head.load_state_dict(tiny.model.lm_head.state_dict())
    whole.save_pretrained(tiny.path)
    reader, prompt = TransformersReader.load(tiny.path, "float32"), tiny.encode("Hello")
    assert reader.fingerprint == tiny.reader.fingerprint  # The vision tower is no part of it.
    assert canary_scores(reader, tiny.probes) == pytest.approx(canary_scores(tiny.reader, tiny.probes), abs=1e-3)
    with engine(tiny.path, tiny.policy(), "torch", language_model_only=True) as llm:
        assert generate(llm, [prompt], 1)[0].probes.scores == pytest.approx(tiny.scores(prompt), abs=1e-3)
