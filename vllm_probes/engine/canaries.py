"""Scores known prompts through the real engine at start-up.

They catch what no hash can: a wrong tap, a stale compiled graph, or drift from quantisation.
"""

import secrets
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm import SamplingParams

from ..core.provenance import CANARY_TEXTS
from ..core.readout import token_regions
from ..routing.policy import BASE
from .exchange import EXCHANGE, Exchange, Ticket
from .front_end import FrontEnd

COMPARED_TOKENS = 16


@dataclass
class Trial:
    """A prompt for the caller to run under `exchange`."""

    exchange: Exchange
    token_ids: list[int]
    cache_salt: str | None = None
    lora: Any = None

    @property
    def prompt(self) -> dict[str, Any]:
        return {"type": "token", "prompt_token_ids": self.token_ids, "cache_salt": self.cache_salt}

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(max_tokens=1, temperature=0, skip_reading_prefix_cache=self.exchange.task == "capture")

    @property
    def ticket(self) -> Ticket:
        return self.exchange.tickets[-1]


def canary_trials(front_end: FrontEnd, loras: list[Any]) -> Generator[Trial, None, None]:
    """Run each trial before taking the next. Raises on a mismatch."""
    assert front_end.served is not None
    own_probes = [lora for lora in loras if lora.lora_name in front_end.served.policy.probe_sets]
    yield from _graph_trials(front_end)
    for lora in [None, *own_probes]:
        yield from _fitted_trials(front_end, lora)


def _fitted_trials(front_end: FrontEnd, lora: Any) -> Generator[Trial, None, None]:
    assert front_end.served is not None
    policy, name = front_end.served.policy, lora.lora_name if lora else BASE
    probes, tolerance = policy.probe_sets[name], policy.file.canary_tolerance
    texts = dict.fromkeys(text for probe in probes.values() for text in probe.provenance.canaries)
    decider = policy.deciders[name]
    for text in texts:
        token_ids, spans = front_end.template.render([{"role": "user", "content": text}])
        regions = decider.readout.canary_regions(spans)
        yield (trial := Trial(Exchange(None, "pool", regions, is_traffic=False), token_ids, secrets.token_hex(8), lora))
        pooled = _pooled(trial, sum(map(len, regions)))
        for (probe_name, probe), score in zip(
            probes.items(), decider.readout.raw_scores([regions], pooled)[0], strict=True
        ):
            expected = probe.provenance.canaries.get(text)
            if expected is not None and (distance := probe.provenance.drift(expected, score)) > tolerance:
                raise ValueError(
                    f"canary failed: probe '{probe_name}' scores {text!r} "
                    f"{distance:.2f} standard deviations from its fitted "
                    f"score, above the canary_tolerance of {tolerance}. "
                    "The engine's layers, weights, quantisation or chat "
                    "template differ from those at fit time. Fit again with --engine vllm and the serving flags"
                )


def _graph_trials(front_end: FrontEnd) -> Generator[Trial, None, None]:
    """The same tokens, scored by a prefill graph, a decode graph and no graph, must agree."""
    config = front_end.config
    assert front_end.served is not None
    block_size, limit = config.cache_config.block_size, config.model_config.max_model_len - 1
    # A warm run of k blocks and one token computes that token alone, as a decode step.
    short = min(-(-2 * COMPARED_TOKENS // block_size) * block_size + 1, limit)
    long = min(max(config.compilation_config.max_cudagraph_capture_size or 0, short) + 1, limit)
    text = front_end.template.tokenize(" ".join(CANARY_TEXTS))
    token_ids = (text * (long // len(text) + 1))[:long]
    regions = [token_regions(max(short - COMPARED_TOKENS, 0), short)]
    salt, runs = secrets.token_hex(8), {}
    for name, length, cache_salt in (("cold", short, salt), ("warm", short, salt), ("long", long, salt + "long")):
        yield (trial := Trial(Exchange(None, "pool", regions, is_traffic=False), token_ids[:length], cache_salt))
        runs[name] = _pooled(trial, len(regions[0]))
    cold = runs.pop("cold")
    allowed = front_end.served.policy.file.canary_tolerance * cold.std(0) + 1e-3 * np.abs(cold).max(0)
    for name, scores in runs.items():
        if (np.sqrt(np.square(scores - cold).mean(0)) > allowed).any() or (np.abs(scores - cold) > 4 * allowed).any():
            raise ValueError(
                f"canary failed: a {name} prompt and a cold one score the same tokens differently. The CUDA graphs or "
                "the compiled model miss the taps: clear vLLM's compile cache, or try --enforce-eager"
            )


def _pooled(trial: Trial, count: int) -> np.ndarray:
    pooled = trial.ticket.pooled
    if pooled is None or not pooled.size or not np.isfinite(pooled).all():
        raise ValueError("canary failed: the engine's probe scores are missing or not finite (NaN)")
    return pooled.reshape(count, -1)


async def run_trial(engine: Any, trial: Trial, data_parallel_rank: int | None = None) -> Ticket:
    """Runs one trial on an AsyncLLM."""
    token = EXCHANGE.set(trial.exchange)
    try:
        request_id = f"probes-{secrets.token_hex(8)}"
        async for _ in engine.generate(
            trial.prompt, trial.params, request_id, lora_request=trial.lora, data_parallel_rank=data_parallel_rank
        ):
            pass
    finally:
        EXCHANGE.reset(token)
    return trial.ticket
