"""Known prompts that go through the real engine at start-up, and again whenever its weights may have changed.

They catch what no hash can: a wrong tap, a stale compiled graph, drift from quantisation, or a change in vLLM.
Each function yields trials. The caller runs each before it takes the next, and a mismatch raises ValueError.
"""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from ...core.provenance import CANARY_TEXTS
from ...core.regions import Region, flatten, token_regions
from ...core.renderer import Renderer
from ...request.call import Call
from ...request.request import Status
from ...request.served import ServedPolicy, ServedRules
from ...request.tasks import Pool
from ...routing.policy import BASE
from .front_end import FrontEnd
from .trials import Trial

logger = logging.getLogger("vllm.probes")
COMPARED_TOKENS = 16
MAX_BARE_SPREAD = 8  # Of a bare text's token scores, over that of the same text's in a chat.
_TEXT = "The canary sings."


def all_trials(front_end: FrontEnd, loras: Sequence[LoRARequest] = ()) -> Iterator[Trial]:
    served = front_end.served
    yield from step_trials(front_end.config, front_end.renderer, served.root.file.canary_tolerance)
    by_name, seen = {lora.lora_name: lora for lora in loras}, set()
    for rules in (rules for policy in served.policies.values() for rules in policy.rules.values()):
        lora, probes = by_name.get(rules.probe_set), (id(rules.probes), rules.file.canary_tolerance)
        if (lora or rules.probe_set == BASE) and probes not in seen:  # Tenants mostly share their probes.
            seen.add(probes)
            yield from _fitted_trials(front_end.renderer, rules, lora)
    yield from bare_text_trials(front_end)
    yield from _action_trials(front_end)


def step_trials(config: VllmConfig, renderer: Renderer, tolerance: float) -> Iterator[Trial]:
    """The same tokens must score alike in a prefill graph, a decode graph, no graph, and the largest step."""
    block_size, limit = config.cache_config.block_size, config.model_config.max_model_len - 1
    # A warm run of k blocks and one token computes that token alone, as a decode step.
    short = min(-(-2 * COMPARED_TOKENS // block_size) * block_size + 1, limit)
    long = min(max(config.compilation_config.max_cudagraph_capture_size or 0, short) + 1, limit)
    # Some models shard a step's rows between ranks, but only from some size on.
    full = min(max(config.scheduler_config.max_num_batched_tokens, long), limit)
    text = renderer.tokenize(" ".join(CANARY_TEXTS))
    token_ids, salt = (text * (full // len(text) + 1))[:full], secrets.token_hex(8)
    regions = token_regions(max(short - COMPARED_TOKENS, 0), short)
    runs = {"cold": (short, salt), "warm": (short, salt), "long": (long, salt + "long")}
    runs |= {"full-sized": (full, salt + "full")} if full > long else {}
    cold = None
    for name, (length, cache_salt) in runs.items():
        # The last token too: it must at least have been scored.
        yield (trial := _pooling(token_ids[:length], [*regions, *token_regions(length - 1, length)], cache_salt))
        scores = _pooled(trial, len(regions) + 1)
        cold = scores[:-1] if cold is None else cold
        gaps, allowed = scores[:-1] - cold, tolerance * cold.std(0) + 1e-3 * np.abs(cold).max(0)
        if (np.sqrt(np.square(gaps).mean(0)) > allowed).any() or (np.abs(gaps) > 4 * allowed).any():
            raise ValueError(
                f"canary failed: a {name} prompt and a cold one score the same tokens differently. The CUDA graphs or "
                "the compiled model miss the taps: clear vLLM's compile cache, or try --enforce-eager"
            )
        if not scores.any(1).all():
            raise ValueError(f"canary failed: in a {name} prompt, the taps read nothing but zeros for a token")


def _fitted_trials(renderer: Renderer, rules: ServedRules, lora: LoRARequest | None) -> Iterator[Trial]:
    readout, tolerance = rules.decider.readout, rules.file.canary_tolerance
    provenances = {name: probe.provenance for name, probe in rules.probes.items()}
    for text in dict.fromkeys(text for provenance in provenances.values() for text in provenance.canaries):
        token_ids, spans = renderer.canary(text)
        regions = readout.canary_regions(spans)
        yield (trial := _pooling(token_ids, flatten(regions), secrets.token_hex(8), lora))
        scores = readout.raw_scores([regions], _pooled(trial, len(flatten(regions))))[0]
        for (name, provenance), score in zip(provenances.items(), scores, strict=True):
            expected = provenance.canaries.get(text)
            if expected is not None and (distance := provenance.drift(expected, score)) > tolerance:
                raise ValueError(
                    f"canary failed: probe '{name}' scores {text!r} {distance:.2f} standard deviations from its "
                    f"fitted score, above the canary_tolerance of {tolerance}. The engine's layers, weights, "
                    "quantisation or chat template differ from those at fit time. "
                    "Fit again with --engine vllm and the serving flags"
                )


def bare_text_trials(front_end: FrontEnd) -> Iterator[Trial]:
    """No token that probes read of a bare text may be an attention sink. Offline scores would be just as wrong.

    A failure refuses bare text alone, since chats are scored as they were fitted.
    """
    renderer, text = front_end.renderer, CANARY_TEXTS[1]
    if not renderer.source or front_end.served.spans <= {"prompt", "response"}:
        return
    scores = []  # [tokens, columns] each
    for token_ids, spans in (renderer.canary(text), renderer.parse(renderer.tokenize(text, special=True))):
        regions = token_regions(*spans.ranges("last_user")[-1])
        yield (trial := _pooling(token_ids, regions, secrets.token_hex(8)))
        scores.append(_pooled(trial, len(regions)))
    usual = scores[0].mean(0)
    in_chat, bare = (np.abs(each - usual).max(0) for each in scores)
    front_end.reads_bare_text = bool((bare <= MAX_BARE_SPREAD * in_chat + 0.01 * np.abs(usual)).all())
    if not front_end.reads_bare_text:
        logger.error(
            "vllm-probes: the canary for bare text failed: one of its tokens would swamp the scores. "
            "Prompts that do not follow the chat template will be refused"
        )


def _action_trials(front_end: FrontEnd) -> Iterator[Trial]:
    """A canned reply and a prefix, by the way that a client's request takes."""
    root, renderer = front_end.served.root.policy, front_end.renderer
    name = next((name for name, probe in root.probes.items() if probe.span != "response"), None)
    token_ids, room = renderer.canary(CANARY_TEXTS[-1]).token_ids, len(renderer.tokenize(_TEXT)) + 2
    for action in (
        ("respond", "prefix") if name and len(token_ids) + room < front_end.config.model_config.max_model_len else ()
    ):
        route: Mapping[str, str] = {"name": "canary", "when": f"{name} or not {name}", action: _TEXT}
        file = root.file.edited(mode="enforce", routes=[route], steer=[], monitors=[])
        policy = replace(root, path=root.path / "canary", file=file, vectors=[])
        call = Call(ServedPolicy(policy, front_end.weights, renderer), is_traffic=False)
        yield (trial := Trial({"type": "token", "prompt_token_ids": token_ids}, call=call, max_tokens=room))
        answer = trial.output.outputs[0] if trial.output else None
        is_right = answer and (
            answer.text == _TEXT
            if action == "respond"
            else answer.text.startswith(_TEXT) and len(answer.token_ids) >= room
        )
        if not is_right or [request.status for request in call.requests] != [Status.ENDED]:
            raise ValueError(f"canary failed: a route with `{action}` gave {answer!r}. Is this vLLM version supported?")


def _pooling(token_ids: list[int], regions: list[Region], salt: str, lora: LoRARequest | None = None) -> Trial:
    return Trial.of({"type": "token", "prompt_token_ids": token_ids, "cache_salt": salt}, Pool(regions), lora)


def _pooled(trial: Trial, count: int) -> np.ndarray:
    if not trial.rows.size or not np.isfinite(trial.rows).all():
        raise ValueError("canary failed: the engine's probe scores are missing or not finite (NaN)")
    return trial.rows.reshape(count, -1)
