"""Engine settings that must work. Each starts an engine of its own."""

import json
from functools import partial

import pytest
import torch

from tests.support.engines import SMALL_FLAGS, asker, check_serving, engine, generate, needs_gpus
from tests.support.servers import Served, audit_lines, eventually
from tests.support.tiny import CANNED, MONITORS, PREFIX, STEER, STOP, WIDTH, Tiny
from vllm_probes.cli.launch import VLLM_COMMAND, Server
from vllm_probes.engine.settings import SCHEDULER, WORKER
from vllm_probes.routing.policy import Policy

matrix = pytest.mark.matrix


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_triton_kernels_under_each_scheduler(tiny, async_scheduling):
    arguments = {"async_scheduling": async_scheduling, "num_gpu_blocks_override": 21}
    with engine(tiny.path, tiny.policy(), "triton", **arguments) as llm:
        check_serving(tiny, asker(llm))


@matrix
def test_without_prefix_caching(tiny):
    with engine(tiny.path, tiny.policy(steer=STEER), enable_prefix_caching=False) as llm:
        check_serving(tiny, asker(llm), steers=True)


def is_nearly_greedy(tiny, prompt, tokens, answer, probes):
    """The operator's tokens are exact, and each of the model's is within rounding of the likeliest."""
    own = {"respond": len(answer), "prefix": len(tiny.tokens(PREFIX))}.get(probes["action"], 0)
    with torch.no_grad():
        logits = tiny.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    gaps = logits.max(1).values - logits[range(len(tokens)), tokens]
    return len(tokens) == len(answer) and tokens[:own] == answer[:own] and (gaps[own:] < 0.1).all()


@matrix
def test_bfloat16(tiny):
    with engine(tiny.path, tiny.policy(), "triton", dtype="bfloat16") as llm:
        check_serving(tiny, asker(llm), tolerance=0.1, oracle=partial(is_nearly_greedy, tiny))


@matrix
@needs_gpus(2)
def test_tensor_parallelism(tiny):
    with Served.tiny(tiny, tiny.policy(steer=STEER, monitors=MONITORS), "--tensor-parallel-size", "2") as server:
        check_serving(tiny, server.ask, steers=True)


@matrix
@needs_gpus(2)
def test_pipeline_parallelism(tiny):
    with Served.tiny(tiny, tiny.policy(monitors=MONITORS), "--pipeline-parallel-size", "2") as server:
        check_serving(tiny, server.ask)
        assert (
            server.chat("Hi", extra_body={"allowed_token_ids": tiny.tokens("$leak")}).choices[0].message.content == STOP
        )


@matrix
@needs_gpus(2)
def test_data_parallelism_with_several_api_servers(tiny, tmp_path):
    audit = tmp_path / "audit.jsonl"
    with Served.tiny(
        tiny, tiny.policy(), "--data-parallel-size", "2", "--api-server-count", "2", "--audit-log", str(audit)
    ) as server:
        eventually(lambda: server.log.read_text().count("canaries passed") == 2)
        server.session.headers["Connection"] = "close"  # So that both servers get requests.
        check_serving(tiny, server.ask)
        assert {choice.message.content for choice in server.chat("$canned", n=4, temperature=1).choices} == {CANNED}
        assert eventually(lambda: server.metric("vllm_probes_decisions_total", route="canned") == 3)
        assert eventually(lambda: len(audit_lines(audit)) == 15)
        server.use(tiny.policy(routes=[{"name": "new", "when": "canned"}]))
        eventually(lambda: server.metric("vllm_probes_policy_info") == 1)
        assert {server.post("/v1/probes", prompt="So $canned")["route"] for _ in range(10)} == {"new"}


@matrix
def test_compilation_on_a_cache_left_by_other_runs(tmp_path):
    tiny = Tiny(tmp_path / "tiny", "qwen3")  # vLLM caches whole compiled models only for its native classes.
    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    flags = ["--compilation-config", '{"mode": 3}']
    with Server([*VLLM_COMMAND, "serve", tiny.path, *SMALL_FLAGS, *flags], env) as stock:
        assert "probes" not in stock.post("/v1/completions", prompt="So $canned", max_tokens=1)
    for runs, steers in enumerate((False, True), 2):
        with Served.tiny(tiny, tiny.policy(steer=STEER * steers), *flags, **env) as server:
            check_serving(tiny, server.ask, steers)
        assert len(list((tmp_path / "cache").rglob("model"))) == runs  # No run shared another's cache key.


def test_prompt_embeddings_are_refused(tiny):
    from vllm.exceptions import VLLMValidationError

    with engine(tiny.path, tiny.policy(), enable_prompt_embeds=True) as llm:
        with pytest.raises(VLLMValidationError, match="fitted on text"):
            llm.generate({"prompt_embeds": torch.randn(4, WIDTH)})
        assert generate(llm, [tiny.encode("$canned")])[0].outputs[0].text == CANNED


@matrix
def test_stock_flags_with_a_pinned_policy_and_prompts_on_stdout(tiny):
    policy = tiny.policy()
    digest = Policy.load(policy).digest
    settings = {"probes": {"policy": str(policy), "expect_policy": digest, "audit_log": "-", "audit_prompts": True}}
    flags = ["--worker-cls", WORKER, "--scheduler-cls", SCHEDULER, "--additional-config", json.dumps(settings)]
    command = [*VLLM_COMMAND, "serve", tiny.path, *SMALL_FLAGS, "--enforce-eager", *flags]
    with Server(command, {"VLLM_PLUGINS": "vllm_probes"}) as server:

        def action():
            return server.post("/v1/probes", prompt="Say $canned")["action"]

        tiny.policy(routes=[])
        eventually(lambda: f"pins {digest}" in server.log.read_text())
        assert server.post("/v1/completions", prompt="Say $canned")["choices"][0]["text"] == CANNED
        assert eventually(lambda: '"prompt":"Say $canned"' in server.log.read_text())
        for edit in ({}, {"routes": []}):  # The kill switch works alone, and beside a change that is refused.
            tiny.policy(mode="shadow", **edit)
            eventually(lambda: action() == "generate")
            assert server.post("/v1/probes", prompt="Say $canned")["shadow_route"] == "canned"
            tiny.policy()
            eventually(lambda: action() == "respond")
