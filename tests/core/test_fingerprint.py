import copy

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.tiny import FAMILIES, Tiny
from vllm_probes.core.fingerprint import adapter_fingerprint, checkpoint_fingerprint, model_fingerprint
from vllm_probes.core.renderer import ChatTemplate


@pytest.mark.parametrize("family", [name for name, (_, style, _) in FAMILIES.items() if style])
def test_a_checkpoint_and_its_model_agree_in_every_dtype(tmp_path, family):
    tiny = Tiny(tmp_path, family, tie_word_embeddings=family == "qwen2")
    recorded = str(checkpoint_fingerprint(tiny.path, tiny.model.config, tiny.reader.renderer))
    for dtype in ("float32", "bfloat16", "float16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny.path, dtype=dtype)
        template = ChatTemplate(transformers.AutoTokenizer.from_pretrained(tiny.path))
        assert model_fingerprint(model, template).differences(recorded) == []


def test_each_part_is_told_apart(tiny):
    recorded, model, tokenizer = str(tiny.reader.fingerprint), copy.deepcopy(tiny.model), copy.deepcopy(tiny.tokenizer)
    assert model_fingerprint(model, ChatTemplate(tokenizer, "{{ messages }}")).differences(recorded) == [
        "chat template"
    ]
    tokenizer.add_tokens(["new"])
    assert model_fingerprint(model, ChatTemplate(tokenizer)).differences(recorded) == ["tokenizer"]
    for parameter in model.model.layers.parameters():
        with torch.no_grad():
            saved = parameter.clone()
            assert model_fingerprint(model).differences(recorded) == []
            parameter.mul_(1.02)
            assert model_fingerprint(model).differences(recorded) == ["weights"]
            parameter.copy_(saved)


def fingerprint_of(tiny, folder, tensors, name="model.safetensors"):
    folder.mkdir()
    (torch.save if name.endswith(".bin") else save_file)(tensors, folder / name)
    return checkpoint_fingerprint(str(folder), tiny.model.config, tiny.reader.renderer)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qweight", torch.int32), ("weight_packed", torch.int32), ("weight_packed", torch.uint8), ("weight", torch.int8)],
)
def test_quantised_weights_are_told_apart(tiny, tmp_path, name, dtype):
    def packed(seed):
        values = torch.randint(torch.iinfo(dtype).max, (16, 8), generator=torch.Generator().manual_seed(seed))
        return {"model.embed_tokens.weight": torch.ones(4, 4), f"model.layers.0.mlp.up_proj.{name}": values.to(dtype)}

    first, same, other = (fingerprint_of(tiny, tmp_path / str(place), packed(place // 2)) for place in range(3))
    assert (same.differences(str(first)), other.differences(str(first))) == ([], ["weights"])


@pytest.mark.parametrize("name", ["consolidated.safetensors", "model-00001-of-00001.safetensors", "pytorch_model.bin"])
def test_every_layout_is_hashed(tiny, tmp_path, name):
    tensors = tiny.model.state_dict()
    own = fingerprint_of(tiny, tmp_path / "own", tensors, name)
    other = fingerprint_of(tiny, tmp_path / "other", {key: 2 * value for key, value in tensors.items()}, name)
    assert own.differences(str(tiny.reader.fingerprint)) == [] and other.differences(str(own)) == ["weights"]


def test_weights_that_cannot_be_hashed_leave_the_other_checks(tiny, tmp_path):
    (tmp_path / "model.gguf").touch()
    for name in (str(tmp_path / "model.gguf"), "s3://bucket/model"):
        with pytest.warns(match="cannot be hashed"):
            found = checkpoint_fingerprint(name, tiny.model.config, ChatTemplate(tiny.tokenizer, "{{ messages }}"))
        assert found.differences(str(tiny.reader.fingerprint)) == ["chat template"]


def test_an_adapter_replaced_in_place_is_noticed(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 8}')
    found = []
    for size in (4, 8):
        save_file({"lora_A": torch.ones(size)}, tmp_path / "adapter_model.safetensors")
        found.append(adapter_fingerprint(str(tmp_path)))
    assert found[0] != found[1]
