"""`vllm-probes eval`: per probe and per route, with intervals."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

import msgspec

from ..core.files import digest, read_json, write_files
from ..core.rates import RealTraffic, shown
from ..evaluation.decisions import decide_all
from ..evaluation.evaluation import Evaluation, rows_by_value
from ..evaluation.real_traffic import on_real_traffic
from ..evaluation.summary import Baseline, Summary
from ..fitting.cells import is_audit_line
from ..fitting.labelled import for_probes
from ..fitting.seen import seen_rows
from ..routing.deployment import Deployment
from ..routing.policy import Policy
from .loading import listed, load_examples, lora_of, open_reader, verified_set
from .printing import ERROR_HEADERS, quoted, real_traffic_table, say, table


def run(args: Namespace) -> int:
    deployment = Deployment.load(args.policy)
    policy = deployment.policy(args.tenant)
    probe_set = policy.probe_set(lora_of(args)[0])
    examples = load_examples(args.data, policy.probe_sets[probe_set])
    is_log = all(is_audit_line(example.fields) for example in examples)
    if not (is_log or args.baseline or any(example.is_labelled or example.route for example in examples)):
        raise ValueError(
            f"{listed(args.data)} has no `labels` or `route` to measure against; "
            "`score` takes unlabelled rows, and so does `eval --baseline`"
        )
    for column in args.by:
        rows_by_value(examples, column)  # Before the model is loaded.
    if shared := seen_rows(examples, policy.folders[probe_set], "fit", "calibration"):
        say(
            f"warning: {len(shared)} rows are shared with the fit or calibration rows, "
            f"which flatters the figures; the first is {shared[0].place}"
        )
    is_policy = args.baseline and args.baseline.suffix.lower() in (".yaml", ".yml")
    earlier = Deployment.load(args.baseline) if is_policy else None
    baseline = read_json(args.baseline, Baseline).decisions if args.baseline and not is_policy else None
    if args.baseline and not is_policy and baseline is None:
        raise ValueError(f"{args.baseline} is not the output of `vllm-probes eval --json`")

    with open_reader(args) as reader:
        examples = for_probes(examples, policy.probe_sets[probe_set])
        rows = [example.render(reader) for example in examples]

        def evaluate(policy: Policy) -> Evaluation:
            name = verified_set(reader, policy, args)
            return Evaluation(policy, name, examples, decide_all(reader, policy, name, rows))

        evaluation = evaluate(policy)
        baseline = evaluate(earlier.tenants.get(args.tenant, earlier.root)).outcomes() if earlier else baseline
        summary = evaluation.summary()
        for name, figures in on_real_traffic(reader, policy.probe_sets[probe_set], examples).items():
            own = summary.probes[name]
            own.ordinary_firing_rate, own.error_in_conversations, own.error_in_wrappers = figures.rates[:3]
        summary.model, summary.fingerprint, summary.tenant = args.model, str(reader.fingerprint), args.tenant
    summary.data, summary.shared_rows = digest(*(path.read_bytes() for path in args.data)), len(shared)
    summary.slices = {column: evaluation.slices(column) for column in args.by}
    if unknown := evaluation.route_names[len(policy.file.routes) + 1 :]:
        say(f"warning: the examples expect routes that the policy lacks: {', '.join(unknown)}")
    if baseline is not None:
        summary.flipped = evaluation.flips(baseline)
    elif is_log:
        summary.flipped = evaluation.flips_since_logged()
    print(json.dumps(msgspec.to_builtins(summary), indent=1) if args.json else "\n\n".join(_paragraphs(summary)))
    if args.report:
        from ..evaluation.report import render_report  # Matplotlib is slow to import.

        page = render_report(evaluation, summary, ", ".join(path.name for path in args.data), deployment.digest)
        write_files({args.report: page.encode()})
    failures = _below(summary, args.fail_under) if args.fail_under is not None else []
    for failure in failures:
        say(f"failed: {failure}")
    return 1 if failures else 0


def _below(summary: Summary, least: float) -> list[str]:
    measured = {
        f"the balanced accuracy of '{name}'": 1 - own.balanced_error.value
        for name, own in summary.probes.items()
        if own.balanced_error
    }
    if summary.route_accuracy:
        measured["route accuracy"] = summary.route_accuracy.value
    if not measured:
        return ["these rows measure neither a probe nor a route"]
    return [f"{name} is {value:.1%}, under {least:.1%}" for name, value in measured.items() if value < least - 1e-12]


def _paragraphs(summary: Summary) -> Iterator[str]:
    probes = summary.probes.items()
    yield f"{summary.rows} rows; policy {summary.policy}; 95% intervals in brackets."
    errors = [
        [name, own.positives, *map(shown, (own.miss_rate, own.false_alarm_rate, own.balanced_error))]
        for name, own in probes
    ]
    yield table(errors, "probe", "positives", *ERROR_HEADERS)
    yield f"Balanced error, mean over probes: {shown(summary.balanced_error)}"
    yield real_traffic_table(
        {
            name: RealTraffic(own.ordinary_firing_rate, own.error_in_conversations, own.error_in_wrappers)
            for name, own in probes
        }
    )
    if bands := [
        [name, each.band, each.rows, f"{each.share:.1%}", each.positives, each.negatives, each.errors]
        for name, own in probes
        for each in own.bands
    ]:
        yield table(bands, "probe", "band", "rows", "share", "positives", "negatives", "errors at zero")
    if summary.route_accuracy:
        routes = [
            [name, own.expected, own.taken, f"{own.share:.1%}", shown(own.recall), shown(own.precision)]
            for name, own in summary.routes.items()
        ]
        yield table(routes, "route", "expected", "taken", "share", "recall", "precision")
        right = sum(row.get(name, 0) for name, row in summary.confusion.items())
        expected = sum(own.expected for own in summary.routes.values())
        yield f"Right routes: {right} of {expected}, {summary.route_accuracy}"
    elif len(summary.routes) > 1:
        yield table([[name, f"{own.share:.1%}"] for name, own in summary.routes.items()], "route", "share")
        yield "No row has labels or an expected route, so none can be called right or wrong."
    for column, slices in summary.slices.items():
        rows = [
            [
                quoted(value),
                own.rows,
                *map(shown, (own.miss_rate, own.false_alarm_rate, own.balanced_error, own.route_accuracy)),
            ]
            for value, own in slices.items()
        ]
        yield table(rows, column, "rows", *ERROR_HEADERS, "right routes")
    if mistakes := [
        [name, each.kind, f"{each.score:+.2f}", each.place.rpartition(", ")[2], quoted(each.text)]
        for name, own in probes
        for each in own.worst_mistakes[:3]
    ]:
        yield table(mistakes, "worst mistakes", "kind", "score", "where", "text")
    if isinstance(summary.flipped, list):
        changes = Counter(each.change for each in summary.flipped)
        tally = f"{changes['fixed']} fixed, {changes['broken']} broken, {changes['changed']} changed"
        yield f"{len(summary.flipped)} decisions flipped since the baseline: {tally}."
        if flips := [
            [each.change, each.before, each.after, ", ".join(each.probes), quoted(each.text)]
            for each in summary.flipped
        ]:
            yield table(flips, "change", "before", "after", "probes", "text")
