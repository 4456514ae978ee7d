"""On a GPU: what `RoutedLLM` costs beside `LLM`. Resident engines with random weights take turns.

python -m benchmarks.gpu_offline 8b 7 stock stock2 p16 steer p256

A side is `stock`, `stock2` (the noise floor), `pN` (N probes and routes, none firing) or `steer` (16, with steering
hooks). An 8B side needs 22 GB. To try the script on a CPU: `tiny 1 stock p2 --shrink 64`.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks.common import MODEL, interleaved, print_machine, ratios, spread
from vllm_probes import portable

ON_CPU = portable.select_if_needed()  # Before anything imports vLLM or Triton.

from transformers import AutoConfig, AutoTokenizer  # noqa: E402

from benchmarks.policies import write_policy  # noqa: E402

if TYPE_CHECKING:
    from vllm import LLM

KV_TOKENS = 28_000  # Room for the largest load without preemption.
ANY_CANARY = 1e3  # Random weights give no scores worth checking.


class Shape(NamedTuple):
    """Of a Llama."""

    width: int
    mlp_width: int
    layers: int
    heads: int = 32
    kv_heads: int = 8

    def kv_bytes(self, tokens: int) -> int:
        """Keys and values, in bfloat16."""
        return 2 * 2 * self.layers * self.kv_heads * (self.width // self.heads) * tokens


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    answer_tokens: int
    repeats: int = 1


SHAPES = {"8b": Shape(4096, 14336, 32), "1b": Shape(2048, 8192, 16), "tiny": Shape(64, 128, 5, 2, 2)}
LOADS = {
    "decode at batch 1": Load(1, 32, 128),
    "decode at batch 256": Load(256, 32, 64),
    "long prefill": Load(16, 1024, 1),
    "short requests": Load(512, 32, 2),
    "first token": Load(1, 64, 1, repeats=20),
}


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("rounds", type=int)
    parser.add_argument("sides", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a Llama's name or folder, for its tokenizer and vocabulary")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size of every load by this")
    parser.add_argument("--hold", type=Path, help="once all sides are up, wait while this file exists")
    arguments = parser.parse_args()
    if unknown := [side for side in arguments.sides if not re.fullmatch(r"stock\d*|p[1-9]\d*|steer", side)]:
        parser.error(f"unknown sides: {', '.join(unknown)}")
    if "stock" not in arguments.sides or len(set(arguments.sides)) < len(arguments.sides):
        parser.error("name each side once, and `stock` among them")
    if min(arguments.rounds, arguments.shrink) < 1:
        parser.error("rounds and --shrink must be at least 1")
    return arguments


def write_model(folder: Path, source: str, shape: Shape) -> str:
    """A configuration and a tokenizer, for vLLM to fill with random weights."""
    sizes = {
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.width // shape.heads,
    }
    AutoConfig.from_pretrained(source, tie_word_embeddings=False, **sizes).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def write_side_policy(side: str, model: str, shape: Shape) -> Path:
    folder = Path(model).with_name(side)
    folder.mkdir()
    if side != "steer":
        return write_policy(folder, model, int(side[1:]), canary_tolerance=ANY_CANARY)
    save_file({str(shape.layers // 3): torch.randn(shape.width)}, folder.parent / "vector.safetensors")
    steer = [{"name": "shift", "when": "p0", "vectors": "../vector.safetensors"}]
    return write_policy(folder, model, 16, canary_tolerance=ANY_CANARY, steer=steer)


def hold(file: Path | None) -> None:
    """Lets several benchmarks start together, which is slow, and then time apart."""
    print("all sides are up", flush=True)
    while file and file.exists():
        time.sleep(0.2)


def compare_loads[Sizes: NamedTuple](
    arguments: argparse.Namespace, loads: Mapping[str, Sizes], timers: Mapping[str, Callable[[Sizes, str], float]]
) -> None:
    """A side's timer takes a load and a seed. All sides get the same prompts, and no round hits another's cache."""
    hold(arguments.hold)
    for name, sizes in loads.items():
        load = sizes._make(max(size // arguments.shrink, 1) for size in sizes)
        sides = {
            side: lambda number, timer=timer, name=name, load=load: timer(load, f"{name} {number}")
            for side, timer in timers.items()
        }
        print_extra_times(f"{arguments.shape}, {name}, {load}", interleaved(sides, arguments.rounds))


def print_extra_times(label: str, times: dict[str, list[float]]) -> None:
    extras = [
        f"{side} {spread([100 * (ratio - 1) for ratio in ratios(own, times['stock'])])}"
        for side, own in times.items()
        if side != "stock"
    ]
    print(f"{label}: stock {1e3 * median(times['stock']):.1f} ms; % extra: {', '.join(extras)}", flush=True)


def start_engine(side: str, model: str, shape: Shape) -> "LLM":
    from vllm import LLM

    from vllm_probes.engine.llm import RoutedLLM

    graphs = {"cudagraph_capture_sizes": [2**power for power in range(10)]}
    options = portable.default_arguments(set()) if ON_CPU else {"dtype": "bfloat16", "compilation_config": graphs}
    options |= {
        "load_format": "dummy",
        "max_model_len": 2048,
        "max_num_seqs": 256,
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": shape.kv_bytes(KV_TOKENS),
        "gpu_memory_utilization": 0.1,  # Only checked against what is free, which the other sides reduce.
    }
    if side.startswith("stock"):
        return LLM(model, **options)  # type: ignore[arg-type]
    return RoutedLLM(model, write_side_policy(side, model, shape), **options)


def time_load(llm: "LLM", load: Load, seed: str) -> float:
    from vllm import SamplingParams, TokensPrompt

    rng, total = random.Random(seed), 0.0
    sampling = SamplingParams(temperature=0, max_tokens=load.answer_tokens, ignore_eos=True)
    for _ in range(load.repeats):
        prompts = [
            TokensPrompt(prompt_token_ids=rng.choices(range(100, 40_000), k=load.prompt_tokens))
            for _ in range(load.requests)
        ]
        start = time.perf_counter()
        answers = llm.generate(prompts, sampling, use_tqdm=False)
        total += time.perf_counter() - start
        assert all(len(answer.outputs[0].token_ids) == load.answer_tokens for answer in answers)
    return total


def run_side(side: str, model: str, shape: Shape, pipe: Connection) -> None:
    """In a process of its own: answers each (load, seed) with its seconds, until the pipe closes."""
    llm = start_engine(side, model, shape)
    try:
        pipe.send("ready")
        while True:
            pipe.send(time_load(llm, *pipe.recv()))
    except (EOFError, ConnectionError):
        pass
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextmanager
def resident_engines(sides: Sequence[str], model: str, shape: Shape) -> Iterator[dict[str, Connection]]:
    """They start together, as each takes over a minute."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for side in sides:
            pipes[side], theirs = context.Pipe()
            processes.append(context.Process(target=run_side, args=(side, model, shape, theirs)))
            processes[-1].start()
            theirs.close()
        for side, pipe in pipes.items():
            try:
                pipe.recv()
            except EOFError:
                raise SystemExit(f"the side {side} did not start") from None
        yield pipes
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join()


def ask(pipe: Connection, load: Load, seed: str) -> float:
    pipe.send((load, seed))
    return pipe.recv()


def main() -> None:
    arguments = parse_arguments(__doc__)
    shape = SHAPES[arguments.shape]
    print_machine("vllm", "triton")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"), arguments.model, shape)
        with resident_engines(arguments.sides, model, shape) as pipes:
            compare_loads(arguments, LOADS, {side: partial(ask, pipe) for side, pipe in pipes.items()})


if __name__ == "__main__":
    main()
