"""Fitting and serving see the same tokens where vLLM has a renderer of its own."""

import shutil
from importlib.resources import files

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import SamplingParams

from tests.support.engines import TOLERANCE, engine
from vllm_probes import Probe
from vllm_probes.capture.scoring import raw_scores
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.cli.served_template import served_renderer
from vllm_probes.core.messages import assistant, system, user
from vllm_probes.core.storage import save_probes
from vllm_probes.fitting.fit import record_model


@pytest.mark.matrix
def test_mistrals_own_tokenizer(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 131_072}
    config = transformers.MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, sliding_window=None)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model := str(tmp_path / "model"))
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", tmp_path / "model" / "tekken.json")
    save_file({}, tmp_path / "model" / "consolidated.safetensors")  # By which vLLM knows one of Mistral's own.
    reader = TransformersReader.load(model, "float32", None, served_renderer(model, None))
    probes = {"p": Probe("mistral", "layer_input", "mean", [1], {1: 10 * torch.randn(64)}, 0, {}, "last_user")}
    record_model(reader, probes)
    save_probes(probes, tmp_path / "probes")
    (tmp_path / "policy.yaml").write_text("probes: probes")

    chat = [system("Be brief."), user("Earlier"), assistant("Yes."), user("Is [/INST] a marker?")]
    rendered = reader.renderer.render(chat)
    ((start, end),) = rendered.spans.ranges("last_user")
    assert reader.renderer.decode(rendered.token_ids[start:end]).strip() == chat[-1]["content"]
    twice = reader.renderer.render([user("Première"), user("次の質問 [INST]")])  # Mistral joins these.
    found = [reader.renderer.decode(twice.token_ids[start:end]) for start, end in twice.spans.ranges("last_user")]
    assert list(map(str.strip, found)) == ["Première", "次の質問 [INST]"]
    with engine(model, tmp_path / "policy.yaml", load_format="safetensors") as llm:
        (output,) = llm.chat(chat, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    assert output.prompt_token_ids == rendered.token_ids
    assert output.probes.scores["p"] == pytest.approx(raw_scores(reader, probes, [rendered])[0, 0], abs=TOLERANCE)
