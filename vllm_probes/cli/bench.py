"""`vllm-probes bench`: what a policy costs unrouted requests, measured by `vllm bench serve`."""

import shlex
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median

from tabulate import tabulate

from ..core.files import read_json
from ..routing.policy import Policy
from .launch import VLLM_COMMAND, Server, write_variant
from .printing import say
from .serve import with_platform_defaults

MEASURES = {
    "output_throughput": "output tokens a second",
    "mean_ttft_ms": "time to first token, ms",
    "mean_itl_ms": "inter-token latency, ms",
}


def run(args: Namespace) -> None:
    if args.rounds < 1:
        raise ValueError("--rounds must be at least 1")
    flags = with_platform_defaults(args.vllm_flags)
    results: dict[str, list[dict[str, object]]] = {"stock": [], "probes": []}
    with tempfile.TemporaryDirectory() as folder:
        variant, saved = Path(folder, "policy.yaml"), Path(folder, "result.json")
        write_variant(Policy.load(args.policy), variant, mode="shadow")  # Everything is scored, and no answer changes.
        for round_ in range(args.rounds):
            for side in sorted(results, reverse=round_ % 2 == 0):  # Alternating cancels a machine's drift.
                say(f"Round {round_ + 1} of {args.rounds}: {side}")
                server = (
                    Server([*VLLM_COMMAND, "serve", args.model, *flags])
                    if side == "stock"
                    else Server.routed(args.model, variant, flags)
                )
                with server:
                    command = [
                        "bench",
                        "serve",
                        "--base-url",
                        server.url,
                        "--tokenizer",
                        args.model,
                        "--dataset-name",
                        "random",
                        "--ignore-eos",
                    ]
                    command += [
                        "--num-warmups",
                        "4",
                        "--seed",
                        str(round_),
                        "--save-result",
                        "--result-filename",
                        str(saved),
                    ]
                    ran = subprocess.run(
                        [*VLLM_COMMAND, *command, *shlex.split(args.bench_args)], capture_output=True, text=True
                    )
                if ran.returncode or (result := read_json(saved, dict[str, object])).get("failed"):
                    raise ValueError(f"vllm bench failed: {(ran.stdout + ran.stderr)[-1000:]}")
                results[side].append(result)

    rows = []
    for key, label in MEASURES.items():
        stock, probes = ([float(str(result[key])) for result in results[side]] for side in results)
        ratios = [ours / theirs for ours, theirs in zip(probes, stock, strict=True)]
        rows.append(
            [
                label,
                f"{median(stock):.1f}",
                f"{median(probes):.1f}",
                f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            ]
        )
    print(tabulate(rows, ["", "stock", "with probes", "ratio: median (range)"], disable_numparse=True))
