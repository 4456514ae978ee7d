"""On a GPU: what probes cost a server over HTTP. Resident servers with random weights take turns.

python -m benchmarks.gpu_serving 8b 5 stock stock2 p16

The sides are those of `benchmarks.gpu_offline`. To try the script on a CPU: `tiny 1 stock p2 --shrink 64`.
"""

import asyncio
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.common import print_machine
from benchmarks.gpu_offline import SHAPES, Shape, compare_loads, parse_arguments, write_model, write_side_policy
from vllm_probes.cli.launch import VLLM_COMMAND, Server
from vllm_probes.cli.serve import with_platform_defaults
from vllm_probes.fitting.shipped import shipped

KV_TOKENS = 40_000  # Room for the largest load without preemption.
SENTENCE_CHARACTERS = 80  # At most, so that the longest prompt fits the context.


class Load(NamedTuple):
    requests: int
    clients: int
    prompt_sentences: int
    answer_tokens: int


LOADS = {
    "one client": Load(1, 1, 4, 128),
    "first token": Load(30, 1, 4, 1),
    "chat": Load(256, 128, 12, 64),
    "short requests": Load(768, 128, 2, 2),
    "long prompts": Load(32, 16, 70, 1),
}


def prompts_for(load: Load, seed: str) -> list[str]:
    """Each opens with a number of its own, so that only the chat template hits the prefix cache."""
    rng = random.Random(seed)
    sentences = [row.text for row in shipped().prompts if row.text.isascii() and len(row.text) <= SENTENCE_CHARACTERS]
    return [
        " ".join([str(rng.random()), *rng.choices(sentences, k=load.prompt_sentences)]) for _ in range(load.requests)
    ]


async def send_all(url: str, load: Load, waiting: list[str]) -> float:
    options = {"max_tokens": load.answer_tokens, "ignore_eos": True, "temperature": 0, "stream": True}

    async def client(session: aiohttp.ClientSession) -> None:
        while waiting:
            body = {"messages": [{"role": "user", "content": waiting.pop()}], **options}
            async with session.post(url + "/v1/chat/completions", json=body) as reply:
                stream = await reply.read()
                assert b'"finish_reason":"length"' in stream, stream

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(load.clients)))
        return time.perf_counter() - start


def time_load(server: Server, load: Load, seed: str) -> float:
    return uvloop.run(send_all(server.url, load, prompts_for(load, seed)))


def start_server(side: str, model: str, shape: Shape) -> Server:
    options = {
        "load-format": "dummy",
        "max-model-len": 2048,
        "max-num-seqs": 128,
        "max-cudagraph-capture-size": 256,
        "kv-cache-memory-bytes": shape.kv_bytes(KV_TOKENS),
        "gpu-memory-utilization": 0.05,  # Only checked against what is free, which the other sides reduce.
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    flags = with_platform_defaults([*flags, "--disable-uvicorn-access-log"])
    if side.startswith("stock"):
        return Server([*VLLM_COMMAND, "serve", model, *flags])
    return Server.routed(model, write_side_policy(side, model, shape), flags)


def main() -> None:
    arguments = parse_arguments(__doc__)
    shape = SHAPES[arguments.shape]
    print_machine("vllm", "triton")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = write_model(Path(folder, "model"), arguments.model, shape)
        # All start before any is waited for, and all are stopped if one fails.
        servers = {side: stack.push(start_server(side, model, shape)) for side in arguments.sides}
        for server in servers.values():
            server.__enter__()
        compare_loads(arguments, LOADS, {side: partial(time_load, server) for side, server in servers.items()})


if __name__ == "__main__":
    main()
