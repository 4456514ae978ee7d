"""Says why a prompt got its scores and its route."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm_probes_kernels.reference import focus_weights

from ..capture.reader import Prompt, Reader
from ..core.columns import Columns
from ..core.regions import NO_FOCUS, token_regions
from ..core.renderer import Rendered
from ..core.spec import ProbeSpec
from ..routing.decision import Decision
from ..routing.policy import Policy
from ..routing.predicates import Test

PASSAGE_TOKENS, PASSAGES = 6, 3
Json = dict[str, object]


def explain(
    reader: Reader, policy: Policy, probe_set: str, rows: Sequence[Rendered], decisions: list[Decision]
) -> list[Json]:
    probes = policy.probe_sets[probe_set]
    columns = Columns(probes.values())
    own_columns = {name: (columns.of(probe)[0], columns.focus_of(probe, NO_FOCUS)) for name, probe in probes.items()}
    prompts = [Prompt(row.token_ids, token_regions(0, len(row.token_ids))) for row in rows]
    explanations: list[Json] = [{} for _ in rows]
    for index, token_scores in reader.scores(prompts, columns.taps, columns.weights):
        row, decision, found = rows[index], decisions[index], {}
        for name, score in decision.scores.items():
            probe, (column, focus) = probes[name], own_columns[name]
            ranges = row.spans.ranges(probe.span) or [(row.spans.length, len(row.token_ids))]
            weights = np.ones(len(token_scores))
            for start, end in ranges if focus != NO_FOCUS else ():
                window = probe.window if probe.has_window else end - start
                logits = torch.tensor(token_scores[start:end, focus])
                weights[start:end] = focus_weights(logits, window, probe.short_message)
            spread = probe.provenance.score_std
            found[name] = {
                "fires": score >= 0,
                "margin": score,
                "margin_in_std": spread and score / spread,
                "passages": [
                    {"text": reader.renderer.decode(row.token_ids[start:end]).strip(), "lift": lift}
                    for start, end, lift in _passages(token_scores[:, column], weights, ranges, probe)
                ],
            }
        explanations[index] = {"probes": found, "routes": _reasons(policy, decision)}
    return explanations


def _passages(
    scores: np.ndarray, weights: np.ndarray, ranges: list[tuple[int, int]], probe: ProbeSpec
) -> list[tuple[int, int, float]]:
    """The highest-scoring stretches that do not overlap, each with its mean's lead over the span's."""
    if probe.pooling == "last":
        ranges = [(ranges[-1][1] - 1, ranges[-1][1])]
    read = np.concatenate([np.arange(start, end) for start, end in ranges])
    leads, candidates = (scores - np.average(scores[read], weights=weights[read])) * weights / weights[read].max(), []
    for start, end in ranges:
        length = min(probe.window if probe.has_window else PASSAGE_TOKENS, end - start)
        lifts = np.convolve(leads[start:end], np.full(length, 1 / length), "valid")
        candidates += [(start + offset, start + offset + length, lift) for offset, lift in enumerate(lifts.tolist())]
    chosen: list[tuple[int, int, float]] = []
    for start, end, lift in sorted(candidates, key=lambda candidate: -candidate[2]):
        if len(chosen) == PASSAGES or (chosen and lift <= 0):
            break
        if all(end <= other_start or start >= other_end for other_start, other_end, _ in chosen):
            chosen.append((start, end, lift))
    return chosen


def _reasons(policy: Policy, decision: Decision) -> list[Json]:
    scores = decision.scores
    reasons: list[Json] = []

    def fact(test: Test) -> str:
        if test.name not in scores:
            return f"{test.name} has nothing to read"
        outcomes = ("does not fire", "fires") if test.is_bare else ("does not hold", "holds")
        return f"{test.key} {outcomes[test.passes(scores[test.name])]} ({scores[test.name]:+.2f})"

    for entry in policy.file.routes:
        matched = entry.predicate.holds({name: scores.get(name, np.nan) for name in entry.predicate.names()})
        facts = ", ".join(dict.fromkeys(map(fact, entry.predicate.tests())))
        if matched and entry.name != decision.route:
            facts += (
                f"; but {decision.route} comes first" if policy.file.enforces(entry) else "; but it is a shadow route"
            )
        elif decision.sticky and entry.name == (decision.route or decision.shadow_route):
            facts += "; but an earlier turn took it, and it is sticky"
        reasons.append({"name": entry.name, "when": entry.when, "matched": matched, "why": facts})
    return reasons
