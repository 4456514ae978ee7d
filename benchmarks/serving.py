"""Real servers over HTTP: what probes cost unrouted requests, and what routing saves over other ways.

python -m benchmarks.serving [ROUNDS [PLOT.svg]]
"""

import random
import secrets
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.common import MODEL, interleaved, print_machine, ratios, seconds, spread
from benchmarks.policies import write_policy
from vllm_probes.cli.launch import VLLM_COMMAND, Server, write_variant
from vllm_probes.cli.serve import with_platform_defaults
from vllm_probes.routing.policy import Policy

CLIENTS, PROMPT_TOKENS, ANSWER_TOKENS, SHORT_ANSWER = 4, 64, 12, 2


def tokens(seed: object, count: int) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 40_000), k=count)


def complete(server: Server, prompt: object, max_tokens: int, **options: object) -> object:
    return server.post(
        "/v1/completions", prompt=prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, **options
    )


def unrouted(server: Server, number: int) -> tuple[float, float, float]:
    """Tokens a second, time to first token, and inter-token latency."""

    def client(index: int) -> list[float]:
        body = {
            "prompt": tokens((number, index), PROMPT_TOKENS),
            "max_tokens": ANSWER_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        with server.session.post(server.url + "/v1/completions", json=body, stream=True) as reply:
            return [time.perf_counter() - start for line in reply.iter_lines(None) if line.startswith(b"data: {")]

    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        arrivals = list(pool.map(client, range(CLIENTS)))
    gaps = [(times[-1] - times[0]) / (ANSWER_TOKENS - 1) for times in arrivals]
    return CLIENTS * ANSWER_TOKENS / max(map(max, arrivals)), mean(times[0] for times in arrivals), mean(gaps)


def speedups(stock: Server, routed: Server, policy: Path, rounds: int) -> dict[str, list[float]]:
    def compare(theirs: object, ours: object) -> list[float]:
        times = interleaved(
            {"theirs": lambda n: seconds(lambda: theirs(n)), "ours": lambda n: seconds(lambda: ours(n))}, rounds
        )
        return ratios(times["theirs"], times["ours"])

    def two_passes(prompt: list[int]) -> None:
        """On our own server, since two identical processes can differ steadily by a sixth on one prefill."""
        # The capture pass, under a salt of its own. It is charged nothing for moving hidden states.
        complete(routed, prompt, 1, cache_salt=secrets.token_hex())
        complete(routed, prompt, SHORT_ANSWER)

    def unseen(side: str, shared: int, own: int, number: int) -> list[int]:
        return tokens("system", shared) + tokens((side, own, number), own)

    found = {}
    for name, shared, own in (
        ("unique 1,000-token prompts, against two passes", 0, 1000),
        ("shared 1,000-token system prompt, against two passes", 1000, 32),
    ):
        found[name] = compare(
            lambda n, sizes=(shared, own): two_passes(unseen("theirs", *sizes, n)),
            lambda n, sizes=(shared, own): complete(routed, unseen("ours", *sizes, n), SHORT_ANSWER),
        )

    (word,) = AutoTokenizer.from_pretrained(MODEL).encode(" no")
    routed.wait_for_policy(
        write_variant(Policy.load(policy), policy, routes=[{"name": "all", "when": "not p0", "respond": " no" * 100}])
    )
    found["100-token canned reply, against forcing its tokens"] = compare(
        lambda n: complete(stock, tokens(("canned", n), 32), 100, allowed_token_ids=[word]),
        lambda n: complete(routed, tokens(("canned", n), 32), 100),
    )
    return found


def plot(found: dict[str, list[float]], path: str) -> None:
    figure = Figure((8, 2.1), layout="constrained")
    axes, labels = figure.subplots(), [name.replace(", against", ",\nagainst") for name in found]
    bars = axes.barh(labels, [median(values) for values in found.values()], color="#1d4ed8", height=0.6)
    axes.bar_label(bars, fmt="%.1f×", padding=4)
    axes.set(xlabel="times faster (median; SmolLM2-135M on a CPU)")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main(rounds: int = 30, plot_path: str | None = None) -> None:
    print_machine("vllm")
    flags = with_platform_defaults(["--max-model-len", "2048"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Two stock servers: their ratio shows how far apart identical servers measure.
        servers = {
            name: stack.enter_context(Server([*VLLM_COMMAND, "serve", MODEL, *flags]))
            for name in ("stock", "stock again")
        }
        for count in (1, 16, 256):
            servers[f"{count} probes"] = stack.enter_context(
                Server.routed(MODEL, write_policy(Path(folder, str(count)), MODEL, count), flags)
            )
        results = interleaved({name: partial(unrouted, server) for name, server in servers.items()}, rounds)
        for name in list(servers)[1:]:
            measures = [
                spread(ratios(*([run[index] for run in results[side]] for side in (name, "stock"))), 3)
                for index in range(3)
            ]
            print("{} over stock: throughput {}, first token {}, between tokens {}".format(name, *measures), flush=True)
        found = speedups(servers["stock"], servers["16 probes"], Path(folder, "16", "policy.yaml"), max(rounds // 2, 2))
    for name, values in found.items():
        print(f"{name}: {spread(values)} times faster")
    if plot_path:
        plot(found, plot_path)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:])  # type: ignore[arg-type]
