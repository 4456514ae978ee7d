"""`vllm-probes fit`: one probe per label, and a starter policy."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import yaml

from ..core.calibration import rule_for
from ..core.files import write_files
from ..core.spec import ProbeSpec
from ..core.storage import load_probe, probe_folders, save_probes
from ..fitting.examples import Example, read_examples
from ..fitting.fit import NoBetterThanChance, fit_recipe
from ..fitting.labelled import Labelled, check_counts
from ..fitting.mistakes import label_counts
from ..fitting.recipe import Recipe
from ..fitting.seen import remember_rows
from ..routing.predicates import P
from ..routing.router import NO_ROUTE
from .loading import listed, load_contexts, load_examples, open_reader
from .printing import print_held_out, say


def run(args: Namespace) -> None:
    recipe, examples = _recipe(args), load_examples(args.data)
    if not (names := list(label_counts(examples))):
        raise ValueError(f"{listed(args.data)} has no labels: give rows a `label` or `labels`")
    _check_folder(args.out, names, recipe.span)
    held_back = _apart_from(examples, load_examples([args.calibration], names)) if args.calibration else []
    data, calibration = Labelled.of(examples, names), Labelled.of(held_back, names) if held_back else None
    check_counts(names, data, calibration, recipe)
    traffic = read_examples(args.traffic) if args.traffic else []

    with open_reader(args) as reader:
        try:
            probes, failure = fit_recipe(reader, names, data, recipe, calibration, traffic), None
        except NoBetterThanChance as error:
            probes, failure = error.probes, error
    if probes:
        save_probes(probes, args.out)
        remember_rows(args.out, list(probes), fit=examples, calibration=held_back)
        _report(probes, args.out, is_calibrated=calibration is not None)
    if failure:
        raise failure


def _recipe(args: Namespace) -> Recipe:
    if args.on == "response" and args.span:
        raise ValueError("--span applies to prompts; a probe fitted --on response reads the answer")
    span = "response" if args.on == "response" else args.span or "last_user"
    recipe = Recipe(span, args.pooling, args.window, args.layers, rule_for(args.max_fpr), load_contexts(args))
    if args.window is not None and not recipe.has_window:
        raise ValueError("--window needs --pooling window or focus")
    return recipe


def _check_folder(out: Path, names: list[str], span: str) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out {out} is a file, not a folder")
    if "policy.yaml" in names:
        raise ValueError("the label 'policy.yaml' would replace the policy file")
    reads = {"response": "answers", "tool": "tool results"}
    for folder in probe_folders(out):
        try:
            earlier = load_probe(folder).span if folder.name in names else span
        except (ValueError, OSError):  # Fitting again is how a damaged probe is mended.
            continue
        if reads.get(earlier) != reads.get(span):
            raise ValueError(
                f"{folder} reads {reads.get(earlier, 'prompts')}, and a policy may rely on that. "
                f"For one that reads {reads.get(span, 'prompts')}, use another label or --out, or delete it first"
            )


def _apart_from(examples: list[Example], held_back: list[Example]) -> list[Example]:
    fitted = {example.key for example in examples}
    if shared := [example for example in held_back if example.key in fitted]:
        say(
            f"warning: leaving out {len(shared)} calibration rows that "
            f"are shared with the fit rows, such as {shared[0].place}"
        )
    return [example for example in held_back if example.key not in fitted]


def _report(probes: Mapping[str, ProbeSpec], out: Path, is_calibrated: bool) -> None:
    first = next(iter(probes.values()))
    say(f"Span {first.span}, pooling {first.pooling}, layers {', '.join(map(str, first.layer_ids))}.")
    print_held_out(probes)
    for name, probe in probes.items():
        if is_calibrated and "calibration_data" not in str(probe.meta["calibration"]):
            say(
                f"warning: the calibration rows lack positives or negatives of '{name}', "
                "so its threshold is set out of fold"
            )
    policy = out / "policy.yaml"
    if not policy.exists():
        write_files({policy: starter_policy(probes).encode()})
    say(f"Saved {len(probes)} probes in {out}. Routes go in {policy}.")


def starter_policy(probes: Mapping[str, ProbeSpec]) -> str:
    is_response = next(iter(probes.values())).span == "response"
    entries = [{"name": f"{name}_probe" if name == NO_ROUTE else name, "when": str(P(name))} for name in probes]
    advice = (
        "# A monitor only reports until you give it `stop: <text>`.\n"
        if is_response
        else "# The first match wins. A route only reports until you give it an action, such as `respond: <text>`.\n"
    )
    return advice + yaml.safe_dump(
        {"probes": ".", "monitors" if is_response else "routes": entries}, sort_keys=False, allow_unicode=True
    )
