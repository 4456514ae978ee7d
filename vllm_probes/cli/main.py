"""The command line's arguments. Each command lives in the module of its name."""

import io
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path


def rate(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"must be a rate from 0 to 1, such as 0.05 or 5%; got {text}")
    return value


def layers(text: str) -> list[int]:
    return sorted({int(layer) for layer in text.split(",")})


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("vllm-probes", description="Route, steer and monitor vLLM requests with linear probes.")
    parser.add_argument("--version", action="version", version=version("vllm-probes"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def data(sub: ArgumentParser, summary: str) -> None:
        sub.add_argument("--data", type=Path, required=True, nargs="+", action="extend", metavar="FILE", help=summary)

    def command(name: str, summary: str, offline: bool = True) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if offline:
            sub.add_argument("--model", required=True, help="a Hugging Face name or a folder")
            data(sub, "examples: JSONL, CSV, TSV, Parquet, .xlsx or an audit log; one file or several")
            sub.add_argument(
                "--dtype",
                default="auto",
                choices=["auto", "float32", "bfloat16", "float16"],
                help="auto: the checkpoint's on a GPU, float32 on a CPU",
            )
            sub.add_argument(
                "--engine",
                default="transformers",
                choices=["transformers", "vllm"],
                help="with vllm, further flags go to vLLM",
            )
            sub.add_argument(
                "--lora", metavar="[NAME=]PATH", help="a LoRA adapter; NAME is its entry in the policy's `adapters`"
            )
            sub.add_argument(
                "--chat-template",
                type=Path,
                metavar="FILE",
                help="the template that the server is given, if not the model's",
            )
        return sub

    def contexts(sub: ArgumentParser) -> None:
        sub.add_argument("--system-prompt", metavar="TEXT", help="put the examples under this system prompt")
        sub.add_argument("--contexts", type=Path, metavar="FILE", help="put the examples after these conversations")

    max_fpr = "bound each probe's false-alarm rate, with 95%% confidence"
    fit = command("fit", "Fit one probe per label.")
    fit.add_argument("--out", type=Path, required=True, help="the probes folder")
    fit.add_argument("--calibration", type=Path, metavar="FILE", help="other examples, to set thresholds on")
    fit.add_argument(
        "--traffic", type=Path, metavar="FILE", help="your own unlabelled prompts, some of which may be positives"
    )
    fit.add_argument("--max-fpr", type=rate, help=max_fpr)
    fit.add_argument(
        "--on",
        default="prompt",
        choices=["prompt", "response"],
        help="response: fit monitors, on the last assistant message",
    )
    fit.add_argument(
        "--span", choices=["last_user", "untrusted", "tool", "prompt"], help="the tokens to read (default: last_user)"
    )
    fit.add_argument(
        "--pooling",
        choices=["focus", "mean", "mean_last", "last", "window"],
        default="auto",
        help="default: focus for the spans last_user and untrusted, and else window",
    )
    fit.add_argument("--window", type=int, help="tokens in a window (default: 12, or 8 for answers)")
    fit.add_argument("--layers", type=layers, metavar="N,N", help="default: four, spread over the model")
    contexts(fit)

    calibrate = command("calibrate", "Move thresholds without fitting again.")
    target = calibrate.add_mutually_exclusive_group(required=True)
    target.add_argument("--probes", type=Path, help="the probes folder")
    target.add_argument("--policy", type=Path, help="or a policy that names it")
    calibrate.add_argument("--max-fpr", type=rate, help=max_fpr + "; needed for unlabelled traffic")
    calibrate.add_argument(
        "--only", action="append", metavar="PROBE", help="leave the other probes alone; may be repeated"
    )
    calibrate.add_argument(
        "--max-recall-loss",
        type=rate,
        default=0.05,
        metavar="RATE",
        help="change nothing if a probe would lose more recall than this (default: 5%%)",
    )
    contexts(calibrate)

    score = command("score", "Print each row's route and scores, as JSON lines.")
    score.add_argument(
        "--explain", action="store_true", help="add margins, reasons for each route, and the passages behind each score"
    )

    evaluate = command("eval", "Measure a policy on labelled examples.")
    evaluate.add_argument("--json", action="store_true", help="print JSON, which --baseline reads")
    evaluate.add_argument("--report", type=Path, metavar="FILE", help="write one HTML page for review")
    evaluate.add_argument(
        "--fail-under",
        type=rate,
        metavar="RATE",
        help="exit 1 if route accuracy or any probe's balanced accuracy is lower",
    )
    evaluate.add_argument(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="list decisions that differ from an earlier `eval --json`, or from another policy",
    )

    evaluate.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also measure the rows of each value of this column, such as source; may be repeated",
    )

    review = command("review", "Write a spreadsheet of the traffic most worth labelling.", offline=False)
    data(review, "audit logs, written with --audit-prompts")
    review.add_argument("--out", type=Path, required=True, help="a new .csv or .xlsx file")
    review.add_argument("--rows", type=int, default=200, help="how many to pick (default: %(default)s)")
    review.add_argument("--only", action="append", metavar="PROBE", help="pick for this probe alone; may be repeated")
    review.add_argument("--tenant", help="pick from this tenant's traffic alone")
    review.add_argument(
        "--skip",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="rows that are labelled already",
    )

    vector = command("vector", "Make steering vectors: the mean activation with a label, less the mean without.")
    vector.add_argument("--label", help="needed if the examples have several")
    vector.add_argument("--layers", type=layers, metavar="N,N", help="default: the middle layer")
    vector.add_argument("--out", type=Path, required=True, help="a .safetensors file")

    check = command("check", "Validate a policy without a model, and print its routes and digest.", offline=False)
    check.add_argument("policy", type=Path)

    serve = command("serve", "Run `vllm serve` with a policy. Further flags go to vLLM.", offline=False)
    serve.add_argument(
        "--expect-policy", metavar="DIGEST", help="refuse any other version of the policy, edits included"
    )
    serve.add_argument("--audit-log", metavar="FILE", help="append one JSON line a request; - is stdout")
    serve.add_argument("--audit-prompts", action="store_true", help="put each prompt and its messages in the audit log")

    doctor = command(
        "doctor", "Check served scores and all actions on this hardware. Further flags go to vLLM.", offline=False
    )
    doctor.add_argument("--data", type=Path, help="your own prompts, in place of the built-in ones")

    bench = command(
        "bench",
        "Compare a policy's speed with stock vLLM's, using `vllm bench`. Further flags go to vLLM.",
        offline=False,
    )
    bench.add_argument("--rounds", type=int, default=3, help="times to start and measure each server")
    bench.add_argument(
        "--bench-args",
        default="--num-prompts 500 --max-concurrency 64",
        help="flags for `vllm bench serve` (default: %(default)s)",
    )

    for sub in (serve, doctor, bench):
        sub.add_argument("model", help="a Hugging Face name or a folder")
    for sub in (score, evaluate, serve, doctor, bench):
        sub.add_argument("--policy", type=Path, required=True)
    for sub in (score, evaluate, calibrate):
        sub.add_argument("--tenant", help="use this tenant's policy")
    return parser


def parse(argv: list[str] | None) -> Namespace:
    parser = build_parser()
    args, vllm_flags = parser.parse_known_args(argv)
    args.vllm_flags = vllm_flags
    if args.vllm_flags and args.command not in ("serve", "doctor", "bench") and getattr(args, "engine", None) != "vllm":
        hint = " (vLLM's flags need --engine vllm)" if hasattr(args, "engine") else ""
        parser.error(f"unrecognized arguments: {' '.join(args.vllm_flags)}{hint}")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        return import_module(f".{args.command}", __package__).run(args) or 0
    except BrokenPipeError:
        return 141
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
