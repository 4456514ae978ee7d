"""On a GPU: the kernels against torch.compile and a device copy, and a CUDA-graph replay check of the hooks.

PYTHONPATH=kernels python -m benchmarks.kernels

It needs only torch and triton. Without a GPU it runs one tiny case under the interpreter, and times nothing.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import triton.testing  # noqa: E402
from vllm_probes_kernels.pool import pool  # noqa: E402
from vllm_probes_kernels.project import PackedWeights, project  # noqa: E402
from vllm_probes_kernels.reference import token_scores  # noqa: E402

from benchmarks.common import interleaved, print_machine, ratios, spread  # noqa: E402
from vllm_probes.core.transforms import AdditiveTransform  # noqa: E402
from vllm_probes.engine.hooks import install_steering, install_taps  # noqa: E402

DEVICE, BLOCK_SIZE, PROMPT_TOKENS = "cuda" if ON_GPU else "cpu", 16, 1024


def torch_project(hidden: Sequence[Tensor], weights: Tensor, slots: Tensor, table: Tensor) -> None:
    """With bfloat16 weights, which is faster and less exact than ours."""
    table[slots] = token_scores(hidden, weights).float()


def torch_mean(table: Tensor, block_table: Tensor) -> Tensor:
    return table.view(-1, BLOCK_SIZE, table.shape[1])[block_table].mean((1, 2))


def compare(label: str, sides: dict[str, Callable[[], Any]], gigabytes: float = 0) -> None:
    if not ON_GPU:
        for work in sides.values():
            work()
        return
    # do_bench flushes the L2 cache before each run, and reports milliseconds.
    timers = {
        name: lambda _, work=work: 1e3 * triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median")
        for name, work in sides.items()
    }
    times = interleaved(timers, 5)
    line = (
        f"{label}: {spread(times['ours'], 1)} us; "
        f"times faster than torch.compile {spread(ratios(times['torch'], times['ours']))}"
    )
    if gigabytes:  # A copy moves each byte twice.
        line += f"; share of bandwidth {spread([ratio / 2 for ratio in ratios(times['copy'], times['ours'])])}"
        line += f", {spread([1e6 * gigabytes / time for time in times['ours']], 0)} GB/s"
    print(line, flush=True)


def time_shape(width: int, taps: int, probes: int, token_counts: Sequence[int]) -> None:
    torch.compiler.reset()
    compiled_project, compiled_mean = (
        torch.compile(function, disable=not ON_GPU) for function in (torch_project, torch_mean)
    )
    weights, most = torch.randn(taps, width, probes, device=DEVICE) / width**0.5, max(token_counts)
    packed, rounded = PackedWeights(weights, torch.bfloat16), weights.bfloat16()
    table = torch.zeros(max(most, PROMPT_TOKENS), probes, device=DEVICE)
    for tokens in token_counts:
        stacked = torch.randn(taps, tokens, width, device=DEVICE, dtype=torch.bfloat16)
        hidden, slots, spare = (
            [tap.clone() for tap in stacked],
            torch.randperm(most, device=DEVICE)[:tokens],
            torch.empty_like(stacked),
        )
        project(hidden, packed, slots, table)
        torch.testing.assert_close(table[slots].double(), token_scores(hidden, weights.double()), atol=1e-3, rtol=0)
        sides = {
            "ours": partial(project, hidden, packed, slots, table),
            "torch": partial(compiled_project, hidden, rounded, slots, table),
            "copy": partial(spare.copy_, stacked),
        }
        compare(f"project {tokens} x {taps} x {width}, {probes} probes", sides, stacked.nbytes / 1e9)
    if taps == 1 and width <= 4096:  # Pooling does not depend on either.
        block_table = (
            torch.randperm(len(table) // BLOCK_SIZE, device=DEVICE).int().view(-1, PROMPT_TOKENS // BLOCK_SIZE)
        )
        regions = torch.tensor(
            [[row, 0, PROMPT_TOKENS, PROMPT_TOKENS, -1] for row in range(len(block_table))],
            dtype=torch.int32,
            device=DEVICE,
        )
        sides = {
            "ours": partial(pool, table, block_table, BLOCK_SIZE, regions),
            "torch": partial(compiled_mean, table, block_table),
        }
        torch.testing.assert_close(sides["ours"](), sides["torch"](), atol=1e-4, rtol=0)
        compare(f"pool {len(regions)} prompts of {PROMPT_TOKENS}, {probes} probes", sides)


class Layer(torch.nn.Linear):
    def forward(self, hidden_states: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        residual = hidden_states if residual is None else hidden_states + residual
        return super().forward(residual).tanh(), residual


class Decoder(torch.nn.Module):
    """A stand-in with vLLM's calling convention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(width, width) for _ in range(4))

    def forward(self, hidden: Tensor) -> Tensor:
        residual = None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual)
        return hidden + residual


@torch.no_grad()
def check_replay() -> None:
    """A graph captured once must follow new inputs and new strengths, with NaN in its padding rows."""
    model, inputs = Decoder(64).to(DEVICE), torch.zeros(8, 64, device=DEVICE)
    taps = install_taps(model, 4, [1, 4], torch.empty(16, 64, device=DEVICE))
    strengths = install_steering(model, 4, [AdditiveTransform({2: torch.randn(64)})], 16, torch.device(DEVICE))
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "eager")
    compiled(inputs)
    replay: Callable[[], Any] = partial(compiled, inputs)
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            compiled(inputs)
        replay = graph.replay
    for _ in range(3):
        inputs.normal_()[6:] = torch.nan
        strengths.copy_(torch.randint_like(strengths, 3))
        replay()
        replayed = [tap[:6].clone() for tap in taps]
        eager = model(inputs)[:6]
        torch.testing.assert_close([*replayed, replayed[1]], [taps[0][:6], taps[1][:6], eager], atol=1e-4, rtol=0)
    print(
        "taps and steering follow a replayed CUDA graph"
        if ON_GPU
        else "no GPU: the code ran, but nothing was timed or replayed"
    )


if __name__ == "__main__":
    print_machine("triton")
    check_replay()
    for shape in product((4096, 8192), (1, 4), (1, 16, 256)) if ON_GPU else [(64, 1, 2)]:
        time_shape(*shape, (1, 64, 256, 4096, 16384) if ON_GPU else (1, 70))
