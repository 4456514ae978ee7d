import copy

import pytest
import torch
import transformers

from tests.support.tiny import FAMILIES, Tiny
from vllm_probes.core.fingerprint import checkpoint_fingerprint, model_fingerprint
from vllm_probes.core.renderer import ChatTemplate


@pytest.mark.parametrize("family", FAMILIES)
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
