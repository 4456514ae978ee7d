import json

import peft
import pytest
import transformers

from tests.support.engines import TOLERANCE, engine
from tests.support.sentences import SENTENCES
from tests.support.servers import Served
from tests.support.tiny import Tiny, user
from vllm_probes.cli.main import main


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("lora"), "qwen3")
    for name in ("own", "other"):
        config = peft.LoraConfig(
            r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
        )
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny.path), config).save_pretrained(
            tiny.folder / name
        )
    data = tiny.folder / "data.jsonl"
    data.write_text(
        "".join(
            json.dumps({"text": text + " $canned $canned" * (index % 2), "labels": ["canned"] * (index % 2)}) + "\n"
            for index, text in enumerate(SENTENCES[:60])
        )
    )
    assert (
        main(
            [
                "fit",
                "--model",
                tiny.path,
                "--lora",
                str(tiny.folder / "own"),
                "--data",
                str(data),
                "--out",
                str(tiny.folder / "own-probes"),
            ]
        )
        == 0
    )
    return (
        tiny,
        data,
        tiny.policy(
            routes=[{"name": "canned", "when": "canned", "respond": "No."}],
            adapters={"own": "own-probes", "shared": "base"},
        ),
    )


def test_each_adapter_gets_its_own_probes(adapted, capsys):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.lora.request import LoRARequest

    tiny, data, policy = adapted
    assert (
        main(
            [
                "score",
                "--model",
                tiny.path,
                "--lora",
                str(tiny.folder / "own"),
                "--policy",
                str(policy),
                "--data",
                str(data),
            ]
        )
        == 0
    )
    offline, chat = json.loads(capsys.readouterr().out.splitlines()[0]), user(SENTENCES[0])

    with engine(tiny.path, policy, enable_lora=True, dtype="float32", max_loras=2) as llm:

        def scores(*lora):
            request = LoRARequest(lora[0], lora[1], str(tiny.folder / lora[2])) if lora else None
            return llm.chat(chat, SamplingParams(max_tokens=1), lora_request=request, use_tqdm=False)[0].probes.scores

        assert scores() == pytest.approx(tiny.scores(tiny.encode(chat)), abs=TOLERANCE)
        assert scores("own", 1, "own") == pytest.approx(offline["scores"], abs=TOLERANCE)
        shared = scores("shared", 2, "other")
        assert shared.keys() == scores().keys() and abs(shared["prompt_last"] - scores()["prompt_last"]) > 1e-2
        with pytest.raises(VLLMValidationError, match="no entry for the LoRA adapter 'unknown'"):
            scores("unknown", 3, "other")
        with pytest.raises(VLLMValidationError, match="fitted on another LoRA adapter"):
            scores("own", 4, "other")


@pytest.mark.matrix
def test_an_unlisted_adapter_gets_a_400(adapted):
    tiny, _, policy = adapted
    with Served.tiny(
        tiny, policy, "--enable-lora", "--lora-modules", *(f"{name}={tiny.folder / name}" for name in ("own", "other"))
    ) as server:
        assert set(server.chat("Hi", model="own", max_tokens=1).probes["scores"]) == {"canned"}
        for stream in (False, True):
            for path, body in (
                ("/v1/chat/completions", {"messages": user("Hi")}),
                ("/v1/responses", {"input": "Hi"}),
                ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}),
            ):
                assert server.send(path, model="other", stream=stream, **body).status_code == 400, (path, stream)
