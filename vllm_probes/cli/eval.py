"""`vllm-probes eval`: per probe and per route, with intervals."""

import json
from argparse import Namespace
from typing import Any

import msgspec

from ..core.files import digest, read_json, write_files
from ..core.rates import Rate, RealTraffic
from ..evaluation.evaluation import Evaluation, decide_all
from ..evaluation.real_traffic import on_real_traffic
from ..fitting.recipe import for_probes
from ..fitting.seen import seen_rows
from ..routing.policy import Policy
from .loading import load_examples, lora_of, open_reader, verified_set
from .printing import quoted, real_traffic_table, say, table


def shown(rate: Any) -> str:
    return str(Rate(**rate)) if rate else "no rows"


def run(args: Namespace) -> int:
    policy = Policy.load(args.policy)
    probe_set = policy.probe_set(lora_of(args)[0])
    examples = load_examples(args.data, policy.probe_sets[probe_set])
    if not any(example.is_labelled or example.route for example in examples):
        raise ValueError(f"{args.data} has no `labels` or `route` to measure against; `score` takes unlabelled rows")
    if shared := seen_rows(examples, policy.folders[probe_set], "fit", "calibration"):
        say(
            f"warning: {len(shared)} rows are shared with the fit or calibration rows, "
            f"which flatters the figures; the first is {shared[0].place}"
        )
    is_policy = args.baseline and args.baseline.suffix.lower() in (".yaml", ".yml")
    earlier = Policy.load(args.baseline) if is_policy else None
    baseline = read_json(args.baseline, dict[str, Any]).get("decisions") if args.baseline and not is_policy else None
    if args.baseline and not is_policy and not isinstance(baseline, list):
        raise ValueError(f"{args.baseline} is not the output of `vllm-probes eval --json`")

    with open_reader(args) as reader:
        examples = for_probes(examples, policy.probe_sets[probe_set])
        rows = [example.render(reader) for example in examples]

        def evaluate(policy: Policy) -> Evaluation:
            name = verified_set(reader, policy, args)
            return Evaluation(policy, name, examples, decide_all(reader, policy, name, rows))

        evaluation = evaluate(policy)
        baseline = evaluate(earlier).outcomes() if earlier else baseline
        real_traffic = on_real_traffic(reader, policy.probe_sets[probe_set], examples)
        origin = {
            "model": args.model,
            "fingerprint": str(reader.fingerprint),
            "data": digest(args.data.read_bytes()),
            "shared_rows": len(shared),
        }
    summary = origin | evaluation.summary()
    for name, figures in real_traffic.items():
        summary["probes"][name] |= figures.to_json()
    if unknown := evaluation.route_names[len(policy.file.routes) + 1 :]:
        say(f"warning: the examples expect routes that the policy lacks: {', '.join(unknown)}")
    if baseline is not None:
        summary["flipped"] = evaluation.flips(baseline)
    print(json.dumps(summary, indent=1) if args.json else as_text(summary))
    if args.report:
        from ..evaluation.report import render_report  # Matplotlib is slow to import.

        write_files({args.report: render_report(evaluation, summary, args.data.name).encode()})
    failures = below(summary, args.fail_under) if args.fail_under is not None else []
    for failure in failures:
        say(f"failed: {failure}")
    return 1 if failures else 0


def below(summary: dict[str, Any], least: float) -> list[str]:
    measured = {
        f"the balanced accuracy of '{name}'": 1 - own["balanced_error"]["value"]
        for name, own in summary["probes"].items()
        if own["balanced_error"]
    }
    if summary["route_accuracy"]:
        measured["route accuracy"] = summary["route_accuracy"]["value"]
    if not measured:
        return ["these rows measure neither a probe nor a route"]
    return [f"{name} is {value:.1%}, under {least:.1%}" for name, value in measured.items() if value < least - 1e-12]


def as_text(summary: dict[str, Any]) -> str:
    probes = summary["probes"]
    rates = ("miss_rate", "false_alarm_rate", "balanced_error")
    parts = [
        f"{summary['rows']} rows; policy {summary['policy']}; 95% intervals in brackets.",
        table(
            [[name, own["positives"], *(shown(own[key]) for key in rates)] for name, own in probes.items()],
            "probe",
            "positives",
            "missed",
            "false alarms",
            "balanced error",
        ),
        f"Balanced error, mean over probes: {shown(summary['balanced_error'])}",
        real_traffic_table({name: msgspec.convert(own, RealTraffic) for name, own in probes.items()}),
    ]
    if accuracy := summary["route_accuracy"]:
        rows = [
            [name, own["expected"], own["taken"], shown(own["recall"]), shown(own["precision"])]
            for name, own in summary["routes"].items()
        ]
        right, total = (
            sum(row.get(name, 0) for name, row in summary["confusion"].items()),
            sum(own["expected"] for own in summary["routes"].values()),
        )
        parts += [
            table(rows, "route", "expected", "taken", "recall", "precision"),
            f"Right routes: {right} of {total}, {Rate(**accuracy)}",
        ]
    mistakes = [
        [name, each["kind"], f"{each['score']:+.2f}", each["place"].rpartition(", ")[2], quoted(each["text"])]
        for name, own in probes.items()
        for each in own["worst_mistakes"][:3]
    ]
    if mistakes:
        parts.append(table(mistakes, "worst mistakes", "kind", "score", "where", "text"))
    if "flipped" in summary:
        flips = [
            [each["before"], each["after"], ", ".join(each["probes"]), quoted(each["text"])]
            for each in summary["flipped"]
        ]
        parts += [
            f"{len(flips)} decisions flipped since the baseline.",
            *([table(flips, "before", "after", "probes", "text")] if flips else []),
        ]
    return "\n\n".join(parts)
