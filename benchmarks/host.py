"""Our host time for a short chat request beside vLLM's own, in real servers, with the audit log on.

python -m benchmarks.host [--json] [--rounds N]

A model on a CPU would hide both, so `benchmarks.ledger` books the device's work apart.
"""

import json
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from benchmarks.classifier import Encoder
from benchmarks.common import MODEL, interleaved, machine, ratios, seconds, spread
from benchmarks.ledger import LEDGER, OWNERS
from benchmarks.policies import write_policy
from tests.support.sentences import SENTENCES
from tests.support.tiny import Tiny, user
from vllm_probes.cli.launch import Server
from vllm_probes.cli.serve import with_platform_defaults, with_probes
from vllm_probes.engine.settings import allowed_plugins
from vllm_probes.server.metrics import PUBLISH_SECONDS

REQUESTS, CLIENTS, ANSWER_TOKENS = 24, 32, 2
IDLE_SECONDS = 3
OURS = OWNERS[:4]
_numbers = count()


def working_nanoseconds(pid: int) -> int:
    """A process's CPU time, less that of Gloo's threads. They only poll, at a rate that varies too much to subtract."""
    threads = [each for each in Path(f"/proc/{pid}/task").iterdir() if "gloo" in (each / "comm").read_text()]
    polling = sum(int((each / "schedstat").read_text().split()[0]) for each in threads)
    return time.clock_gettime_ns(~pid << 3 | 2) - polling  # Linux's id of another process's CPU clock.


class BookedServer(Server):
    def __init__(self, model: str, folder: Path, probes: int, kernels: str = "triton") -> None:
        """With no probes, stock vLLM."""
        folder.mkdir()
        self.counters = np.memmap(folder / "ledger", np.int64, "w+", shape=len(OWNERS))
        env = {LEDGER: str(folder / "ledger"), "OMP_NUM_THREADS": "1", "VLLM_PROBES_KERNELS": kernels}
        flags = ["--max-model-len", "1024", "--kv-cache-memory-bytes", str(1 << 27), "--gpu-memory-utilization", "0.1"]
        if probes:
            policy = write_policy(folder / "probes", model, probes)
            flags = with_probes({"policy": str(policy), "audit_log": str(folder / "audit.jsonl")}, flags)
            env["VLLM_PLUGINS"] = allowed_plugins()
        flags = flags if probes else with_platform_defaults(flags)
        super().__init__([sys.executable, "-m", "benchmarks.ledger", "serve", model, *flags], env)

    def _clocks(self) -> np.ndarray:
        own = psutil.Process(self.process.pid)
        total = sum(working_nanoseconds(each.pid) for each in [own, *own.children(recursive=True)])
        return np.array([*self.counters, total, time.monotonic_ns()])

    @cached_property
    def idle(self) -> np.ndarray:
        """Each clock's rate with no traffic: polling, and watching files. It is no request's cost."""
        before = self._clocks()
        time.sleep(IDLE_SECONDS)
        spent = self._clocks() - before
        return spent / spent[-1]

    def measure(self, text: str, requests: int, clients: int, _round: int = 0) -> dict[str, float]:
        """Microseconds a request."""

        def send(_: int) -> None:
            options = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
            self.post("/v1/chat/completions", messages=user(f"{next(_numbers)} {text}"), **options)

        before = self._clocks()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(send, range(requests)))
        time.sleep(PUBLISH_SECONDS)  # Until the audit log and the metrics have them all.
        spent = self._clocks() - before
        *booked, total, _ = ((spent - self.idle * spent[-1]) / 1000 / requests).tolist()
        own = dict(zip(OURS, booked, strict=False))
        return own | {"ours": sum(own.values()), "vllm": total - sum(booked)}


def beside_vllm(folder: Path, rounds: int) -> dict[str, object]:
    tiny, report = Tiny(folder), {"machine": machine("vllm")}
    with ExitStack() as stack:
        servers = {"vllm": BookedServer(tiny.path, folder / "stock", 0)}
        servers |= {str(probes): BookedServer(tiny.path, folder / str(probes), probes) for probes in (16, 256)}
        for server in servers.values():
            stack.callback(server.stop)
        for server in servers.values():
            stack.enter_context(server)
        for load, requests, clients in (("request", REQUESTS, 1), ("busy_request", 2 * CLIENTS, CLIENTS)):
            sides = {name: partial(each.measure, SENTENCES[0], requests, clients) for name, each in servers.items()}
            runs = interleaved(sides, rounds)
            times = {name: [run["vllm" if name == "vllm" else "ours"] for run in own] for name, own in runs.items()}
            report[f"{load}_us"] = {name: round(median(own), 1) for name, own in times.items()}
            report[f"{load}_parts"] = {
                name: {part: round(median(run[part] for run in runs[name])) for part in [*OURS, "vllm"]}
                | {"share of stock vllm's": spread(ratios(times[name], times["vllm"]), 3)}
                for name in ("16", "256")
            }
        report["idle_us_a_second"] = {name: round(1e6 * each.idle[-2]) for name, each in servers.items()}
    return report


def beside_a_classifier(folder: Path, rounds: int) -> None:
    """On a real model and one thread. On a CPU, both kernels' work is in PyTorch here, and is booked to us."""
    torch.set_num_threads(1)
    encoder = Encoder()
    with BookedServer(MODEL, folder, 16, "triton" if torch.cuda.is_available() else "torch") as server:
        for sentences in (1, 16, 70):
            text = " ".join(SENTENCES[:sentences])
            sides = {
                "ours": lambda _, text=text: server.measure(text, 1, 1)["ours"],
                "encoder": lambda _, text=text: 1e6 * seconds(lambda: encoder.embed([text])),
            }
            ours, theirs = interleaved(sides, rounds).values()
            print(
                f"{len(text.split())} words, µs: we add {spread(ours, 0)}; a classifier {spread(theirs, 0)};", end=" "
            )
            print(f"times less {spread(ratios(theirs, ours), 1)}", flush=True)


def main() -> None:
    parser = ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = beside_vllm(Path(folder), args.rounds)
        print(json.dumps(report) if args.json else "\n".join(f"{key}: {value}" for key, value in report.items()))
        if not args.json:
            beside_a_classifier(Path(folder, "real"), 2 * args.rounds)


if __name__ == "__main__":
    main()
