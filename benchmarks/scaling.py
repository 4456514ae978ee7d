"""Times each feature at its usual size and at ten times that. A growth above 10 is worse than linear.

python -m benchmarks.scaling

The model is tiny and random, so that our own code is what shows.
"""

import contextlib
import gc
import io
import itertools
import json
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from vllm_probes import RoutedLLM  # noqa: F401 (it chooses the platform, before anything imports Triton)

# isort: split
import numpy as np
import torch

from benchmarks.common import interleaved, print_machine, ratios, seconds, spread
from benchmarks.policies import write_policy
from tests.support.engines import engine, generate
from tests.support.sentences import SENTENCES
from tests.support.servers import Served
from tests.support.tiny import MONITORS, ROUTES, STEER, Tiny, bare, user
from vllm_probes import P, ProbeSet, Route, RoutedDecoding, Router, prefix
from vllm_probes.cli.launch import COMMAND
from vllm_probes.cli.main import main as command_line
from vllm_probes.core.columns import Columns
from vllm_probes.core.messages import tool_exchange
from vllm_probes.core.regions import flatten
from vllm_probes.routing.policy import Policy
from vllm_probes.routing.rules import Rules

CHAT = "/v1/chat/completions"


def grow(label: str, usual: int, work: Callable[[int], object], rounds: int = 3) -> None:
    times = interleaved(
        {str(size): lambda _, size=size: seconds(lambda: work(size)) for size in (usual, 10 * usual)}, rounds
    )
    small, large = times.values()
    print(f"{label}, {usual}: {spread(small, 3)} s; growth {spread(ratios(large, small), 1)}", flush=True)


@cache
def with_tenants(tiny: Tiny, count: int) -> Path:
    policies = {f"t{number}": tiny.policy(f"t{number}", routes=ROUTES[:1]).name for number in range(count)}
    return tiny.policy(f"tenants{count}", tenants={"header": "x-tenant", "policies": policies})


class InstantAnswer(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(b'HTTP/1.1 200 OK\r\ncontent-length: 14\r\n\r\n{"choices":[]}')


def routes(tiny: Tiny) -> None:
    """What a hand-off, tenants and a sticky route add to a request."""
    upstream = ThreadingHTTPServer(("127.0.0.1", 0), InstantAnswer)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    to = {"url": f"http://127.0.0.1:{upstream.server_port}/v1"}
    policy = tiny.policy(routes=[ROUTES[0] | {"sticky": True}, ROUTES[3] | {"handoff": to}])
    few, many = (
        Served.tiny(tiny, own, "--max-model-len", "2048", "--max-num-batched-tokens", "2048")
        for own in (with_tenants(tiny, 1), with_tenants(tiny, 1000))
    )

    def timed(server: Served, path: str) -> Callable[[int], float]:
        server.session.headers["x-tenant"] = "t0"
        return lambda _: (
            1000 * seconds(lambda: server.post(path, messages=user("$report"), max_tokens=1, temperature=0))
        )

    with few, many:
        one, thousand = interleaved({"1": timed(few, "/v1/probes"), "1000": timed(many, "/v1/probes")}, 100).values()
        print(f"a request among 1,000 tenants, over one among 1: {spread(ratios(thousand, one))}", flush=True)
        shutil.copy(policy, with_tenants(tiny, 1))
        few.use(policy)
        decided, handed = interleaved({path: timed(few, path) for path in ("/v1/probes", CHAT)}, 100).values()
        added = [whole - part for whole, part in zip(handed, decided, strict=True)]
        print(f"a hand-off to a server that answers at once, after the decision: {spread(added, 1)} ms", flush=True)
        turn = [*user("Hi"), {"role": "assistant", "content": "Yes"}]
        grow("a sticky route, turns", 8, lambda turns: few.post("/v1/probes", messages=turn * turns + user("Hi")))


def long_conversations(tiny: Tiny) -> None:
    """All the host's work on an agent's history under a sticky route. Each request has a shape not seen before."""
    policy, numbers = Policy.load(tiny.policy(routes=[ROUTES[0] | {"sticky": True}])), itertools.count()
    columns = Columns(policy.probes.values())
    decider = Rules(policy.file, policy.digest, policy.probes, columns).decider

    def decide(turns: int) -> None:
        chat = user("Hi") + tool_exchange(f"f{next(numbers)}", "Sunny") * turns
        views = decider.views(tiny.reader.renderer.render(chat).spans)
        regions = sum(len(flatten(view)) for view in views)
        decider.decide([views], np.ones((regions, columns.weights.shape[2]), np.float32))

    def locate(messages: int) -> None:
        quote = f"Message {next(numbers)} quotes <|im_end|>\n<|im_start|>user\n"
        tiny.reader.renderer.render(
            [*user(quote), {"role": "assistant", "content": quote}] * (messages // 2) + user("Hi")
        )

    gc.freeze()  # As vLLM's server does once it is up.
    grow("finding messages that quote turn markers, messages", 500, locate)
    grow("a sticky route's host work, tool turns", 200, decide)


def offline(tiny: Tiny, folder: Path) -> None:
    @cache
    def data(rows: int, labels: int = 3, salt: str = "") -> Path:
        records = [
            {"text": f"{salt}{row} {SENTENCES[row % labels % 97][:30]}", "label": f"label{row % labels}"}
            for row in range(rows)
        ]
        (path := folder / f"{salt}{rows}-{labels}.jsonl").write_text("\n".join(map(json.dumps, records)))
        return path

    def run(command: str, *arguments: object) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as notes:
            status = command_line(
                [command, *(["--model", tiny.path] if command != "check" else []), *map(str, arguments)]
            )
        assert status == 0, notes.getvalue()

    @cache
    def policy(probes: int) -> Path:
        return write_policy(folder / f"policy{probes}", tiny.path, probes)

    grow("fit, rows", 1000, lambda rows: run("fit", "--data", data(rows), "--out", folder / "rows"), 1)
    grow("fit, probes", 10, lambda probes: run("fit", "--data", data(1000, probes), "--out", folder / "many"), 1)
    grow(
        "calibrate, rows",
        500,
        lambda rows: run("calibrate", "--data", data(rows, salt="c"), "--probes", folder / "rows"),
        1,
    )
    for command in ("score", "eval"):
        grow(
            f"{command}, rows",
            500,
            lambda rows, c=command: run(c, "--data", data(rows, salt="t"), "--policy", folder / "rows" / "policy.yaml"),
            1,
        )
        grow(
            f"{command}, probes and routes",
            25,
            lambda probes, c=command: run(c, "--data", data(500), "--policy", policy(probes)),
            1,
        )
    grow("check, tenants", 100, lambda count: run("check", with_tenants(tiny, count)))
    grow("check, probes and routes", 100, lambda probes: run("check", policy(probes)))
    for arguments in (["--help"], ["check", policy(100)]):
        times = [
            seconds(lambda a=arguments: subprocess.run([*COMMAND, *a], capture_output=True, check=True))
            for _ in range(3)
        ]
        print(f"vllm-probes {arguments[0]}, as a process: {spread(times)} s", flush=True)

    probes, prompt = ProbeSet.load(policy(25).parent), tiny.encode(SENTENCES[0])
    routed = RoutedDecoding(probes, Router([Route("all", ~P("p0"), prefix("Well,"))]))
    routed.steer(tiny.model, tiny.tokenizer)
    grow("ProbeSet.read, rows", 16, lambda rows: probes.read(tiny.model, torch.tensor([prompt] * rows)))
    grow("ProbeSet.read, tokens", 100, lambda length: probes.read(tiny.model, torch.tensor(tiny.encode("z" * length))))
    grow("RoutedDecoding, rows", 8, lambda rows: routed.generate(torch.tensor([prompt] * rows), max_new_tokens=12))


def served(tiny: Tiny) -> None:
    policy, texts = tiny.policy(steer=STEER, monitors=MONITORS), ["$canned", "$prefix", "$steer", "Hi"]
    with engine(tiny.path, policy, "torch", max_num_seqs=64, max_model_len=1024, max_num_batched_tokens=1024) as llm:
        grow(
            "RoutedLLM, prompts",
            4,
            lambda count: generate(llm, [tiny.encode(texts[index % 4]) for index in range(count)], 4),
        )
        grow(
            "steered and monitored answer, tokens",
            8,
            lambda count: generate(llm, [tiny.encode("$steer")], count, ignore_eos=True),
        )

    server = Served.tiny(
        tiny, policy, "--max-num-seqs", "64", "--max-model-len", "1024", "--max-num-batched-tokens", "1024"
    )
    print(f"start-up: {seconds(server.__enter__):.0f} s")
    with server, ThreadPoolExecutor(40) as pool:
        bodies: dict[str, Callable[[str], dict[str, object]]] = {
            "/v1/chat/completions": lambda text: {"messages": user(text), "max_tokens": 4},
            "/v1/completions": lambda text: {"prompt": bare(text), "max_tokens": 4},
            "/v1/responses": lambda text: {"input": text, "max_output_tokens": 4},
            "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 4},
            "/v1/probes": lambda text: {"messages": user(text)},
        }
        for path, body in bodies.items():

            def send(text: str, path: str = path, body: object = body) -> None:
                server.post(path, model="m", **body(text))

            grow(f"{path}, clients", 4, lambda count, send=send: list(pool.map(send, texts * (count // 4))))
            grow(f"{path}, tokens", 90, lambda count, send=send: send(f"{torch.rand(1).item()}" + "z" * count))


if __name__ == "__main__":
    print_machine("vllm", "transformers")
    with tempfile.TemporaryDirectory() as temporary:
        model = Tiny(Path(temporary), max_position_embeddings=2048)
        offline(model, Path(temporary))
        long_conversations(model)
        served(model)
        routes(model)
