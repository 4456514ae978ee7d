"""`vllm-probes calibrate`: moves thresholds, and leaves directions alone."""

import math
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..capture.scoring import raw_scores
from ..core.calibration import Rule, require_negatives, rule_for
from ..core.provenance import Provenance
from ..core.spec import ProbeSpec
from ..core.storage import load_probes, save_probes
from ..fitting.contexts import in_contexts
from ..fitting.examples import Example
from ..fitting.fit import longest_span
from ..fitting.labelled import for_probes
from ..fitting.recalibration import Recalibration
from ..fitting.seen import remember_rows, seen_rows
from ..fitting.thresholds import Scored, can_calibrate
from ..routing.schema import suggestion
from .loading import listed, load_contexts, load_examples, lora_of, open_reader, policy_of, verify
from .printing import print_held_out, say


def run(args: Namespace) -> None:
    policy, folder = policy_of(args) if args.policy else None, args.probes
    if policy:
        probe_set = policy.probe_set(lora_of(args)[0])
        if policy.file.adapters.get(probe_set, policy.file.probes).startswith("hf://"):
            raise ValueError("these probes are on the Hugging Face Hub; download them to a folder to calibrate them")
        folder = policy.folders[probe_set]
    probes, rule = load_probes(folder), rule_for(args.max_fpr)
    if unknown := [name for name in args.only or () if name not in probes]:
        raise ValueError(f"--only: unknown probe '{unknown[0]}'{suggestion(unknown[0], list(probes))}")
    examples = _unseen_examples(args, probes, folder)
    probes = {name: probes[name] for name in args.only or probes}
    examples = for_probes(examples, probes)
    labels = _usable_labels(probes, examples, rule)
    if not (probes := {name: probes[name] for name in labels}):
        raise ValueError(f"{listed(args.data)} can calibrate none of the probes")

    with open_reader(args) as reader:
        verify(reader, probes, bool(policy and policy.file.allow_model_mismatch))
        rows = in_contexts(examples, load_contexts(args), reader)
        scores = raw_scores(reader, probes, rows)
    moves = {}
    for (name, probe), own in zip(probes.items(), scores.T, strict=True):
        is_known = ~np.isnan(labels[name]) & np.isfinite(own)
        offset = policy.file.offset.get(name, 0.0) if policy else 0.0
        move = moves[name] = Recalibration(probe, Scored(own[is_known], labels[name][is_known]), rule, offset)
        recall = "from {:.0%} to {:.0%}".format(*recalls) if (recalls := move.recalls()) else "by an unknown amount"
        say(f"{name}: every score moves by {move.bias - probe.bias:+.3f}, and its recall {recall}")
    _require_small_losses(moves, args.max_recall_loss)
    for move in moves.values():
        move.apply()
        move.probe.record(Provenance(longest_span=longest_span(move.probe.span, rows)))
    save_probes(probes, folder)
    remember_rows(folder, list(probes), calibration=examples)
    print_held_out(probes)


def _unseen_examples(args: Namespace, probes: Mapping[str, ProbeSpec], folder: Path) -> list[Example]:
    examples = load_examples(args.data, probes)
    if shared := {example.key for example in seen_rows(examples, folder, "fit")}:
        say(f"warning: leaving out {len(shared)} rows that are shared with the fit rows, whose scores are too good")
        examples = [example for example in examples if example.key not in shared]
    if not examples:
        raise ValueError(
            f"every row of {listed(args.data)} was fitted on; thresholds need rows that the probes never saw"
        )
    if not any(example.labels for example in examples):
        if args.max_fpr is None:
            raise ValueError(
                f"{listed(args.data)} has no labels. To treat it as ordinary traffic, "
                "say how much of it may fire, with --max-fpr"
            )
        say("No labels: treating every row as a negative.")
    return examples


def _usable_labels(probes: Mapping[str, ProbeSpec], examples: list[Example], rule: Rule) -> dict[str, np.ndarray]:
    labels = {}
    for name, probe in probes.items():
        is_usable = [example.has_span(probe.span) for example in examples]
        own = np.where(is_usable, [name in example.labels for example in examples], np.nan)
        if not can_calibrate(own, rule):
            say(f"warning: leaving '{name}' alone: these rows lack its positives or negatives")
            continue
        if isinstance(rule, tuple):
            require_negatives(int((own == 0).sum()), rule[1])
        labels[name] = own
    return labels


def _require_small_losses(moves: Mapping[str, Recalibration], accepted: float) -> None:
    if costly := {name: move for name, move in moves.items() if move.loss() > accepted + 1e-9}:
        costs = [
            f"'{name}' would lose {100 * move.loss():.0f} points of recall"
            if move.recalls()
            else f"'{name}' keeps no scores from its fit, so it could lose any amount of recall"
            for name, move in costly.items()
        ]
        needed = math.ceil(100 * max(move.loss() for move in costly.values()) - 1e-6)
        raise ValueError(
            f"nothing was changed: {'; '.join(costs)}. Rows that the label describes may be among the negatives. "
            f"Label them, pass unlabelled traffic to `fit --traffic`, "
            f"or accept the loss with --max-recall-loss {needed}%"
        )
