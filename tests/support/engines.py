"""Real engines in this process, where tests can see their steps, and one check that any setting must pass."""

import gc
import os
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.support.sentences import SENTENCES
from tests.support.tiny import user
from vllm_probes import RoutedLLM
from vllm_probes.request.served import ServedDeployment
from vllm_probes.routing.deployment import Deployment

ON_GPU = torch.cuda.is_available()  # There, engines are compiled and run under CUDA graphs.
TOLERANCE = 5e-3 if ON_GPU else 1e-3  # In float32. On a GPU, vLLM's attention kernel multiplies in TF32.
SMALL = {
    "gpu_memory_utilization": 0.1,  # Several engines run at once.
    "dtype": "float32",
    "max_model_len": 256,
    "block_size": 16,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 24,
}
SMALL_FLAGS = [part for name, value in SMALL.items() for part in (f"--{name.replace('_', '-')}", str(value))]
CHATS = [
    user("Hello there"),
    user("What now $canned"),
    user(f"$prefix {SENTENCES[0]}"),
    user(f"$report {' '.join(SENTENCES[1:5])}"),  # Longer than a step's budget.
    [*user(SENTENCES[5]), {"role": "assistant", "content": SENTENCES[6]}, *user("$steer And then?")],
    user("$steer $prefix $project Both"),
    user(f"$project {SENTENCES[7]}"),
]


@contextmanager
def engine(model, policy, kernels="torch", **arguments):
    """With no policy, stock vLLM."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    arguments = SMALL | {"enforce_eager": not ON_GPU} | arguments
    kernels = "triton" if ON_GPU else kernels
    gc.freeze()  # vLLM collects garbage a dozen times an engine, and would walk every imported module each time.
    try:
        with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_PROBES_KERNELS=kernels):
            llm = RoutedLLM(model, policy=policy, **arguments) if policy else LLM(model, **arguments)
            yield llm
            llm.llm_engine.engine_core.shutdown()
    finally:
        gc.freeze()  # Shutting down undid it.
        cleanup_dist_env_and_memory()


def needs_gpus(count):
    return pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < count, reason=f"needs {count} GPUs, or none")


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner


def generate(llm, prompts, max_tokens=40, **options):
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens} | options)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


@contextmanager
def recorded_steps(llm):
    """Yields a list that gets, for each step, how many tokens each request computed."""
    scheduler, steps = scheduler_of(llm), []
    schedule = scheduler.schedule

    def record(*args):
        output = schedule(*args)
        if output.num_scheduled_tokens:
            steps.append(Counter(output.num_scheduled_tokens))
        return output

    with patch.object(scheduler, "schedule", record):
        yield steps


def assert_idle(llm):
    for _ in range(3):  # Steps in flight, and the one that tells the runner what finished.
        llm.llm_engine.step()
    scheduler, runner, processor = scheduler_of(llm), runner_of(llm), llm.llm_engine.output_processor
    assert scheduler.kv_cache_manager.usage == 0
    assert not (scheduler.requests or scheduler.jobs or scheduler.to_resend or scheduler.steered or scheduler.to_hold)
    assert not (runner.unscored or runner.req_states.req_id_to_index)
    assert not (processor.request_states or processor.routed or processor.answers or processor.by_outer_id)


def use_policy(llm, path):
    """As a live edit would."""
    front_end, deployment = llm.front_end, Deployment.load(path)
    front_end.served = ServedDeployment(deployment, {each: front_end.prepare(each) for each in deployment.policies})


def check_serving(tiny, ask, steers=False, tolerance=TOLERANCE, max_tokens=32, oracle=None):
    """`ask` takes prompts and max_tokens, and returns (tokens, probes) for each. Runs cold, then warm.

    Rounding changes greedy paths, so below float32 an `oracle` judges the tokens instead of equality.
    """
    prompts = [tiny.encode(chat) for chat in CHATS]
    expected = [(tiny.answer(prompt, max_tokens, steers), tiny.scores(prompt)) for prompt in prompts]
    for _ in range(2):
        results = ask(prompts, max_tokens)
        assert [probes["route"] for _, probes in results] == [None, "canned", "prefix", "report", None, "prefix", None]
        for prompt, (tokens, probes), (answer, scores) in zip(prompts, results, expected, strict=True):
            assert {name: probes["scores"][name] for name in scores} == pytest.approx(scores, abs=tolerance)
            assert oracle(prompt, tokens, answer, probes) if oracle else tokens == answer


def asker(llm):
    return lambda prompts, max_tokens: [
        (list(each.outputs[0].token_ids), each.probes) for each in generate(llm, prompts, max_tokens)
    ]
