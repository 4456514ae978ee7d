"""On a GPU: the kernels against torch.compile and a device copy, and a CUDA-graph replay check of the hooks.

PYTHONPATH=kernels python -m benchmarks.kernels

Every side is timed as the replay of a CUDA graph, so no ratio counts a launcher; launches have a line of their own.
It needs only torch and triton. Without a GPU it runs one tiny case under the interpreter, and times nothing.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import triton.testing  # noqa: E402
from vllm_probes_kernels.launch import Argument, Launcher  # noqa: E402
from vllm_probes_kernels.pool import pool  # noqa: E402
from vllm_probes_kernels.project import PackedWeights, project  # noqa: E402
from vllm_probes_kernels.reference import token_scores  # noqa: E402
from vllm_probes_kernels.tiles import Hardware, terms_for  # noqa: E402

from benchmarks.common import interleaved, print_machine, ratios, seconds, spread  # noqa: E402
from vllm_probes.core.transforms import AdditiveTransform  # noqa: E402
from vllm_probes.engine.worker.hooks import Steering, install_taps  # noqa: E402

DEVICE, BLOCK_SIZE, PROMPT_TOKENS = "cuda" if ON_GPU else "cpu", 16, 1024
LAUNCHES = 200  # Few enough that the GPU's queue never makes the host wait.


def torch_project(hidden: Sequence[Tensor], weights: Tensor, slots: Tensor, table: Tensor) -> None:
    """With bfloat16 weights, which with few columns is less exact than ours."""
    table[slots] = token_scores(hidden, weights).float()


def torch_mean(table: Tensor, block_table: Tensor) -> Tensor:
    return table.view(-1, BLOCK_SIZE, table.shape[1])[block_table].mean((1, 2))


def captured(work: Callable[[], object]) -> Callable[[], object]:
    """The replay of `work` as a CUDA graph. Without a GPU, `work` itself."""
    work()  # Compiles, which a capture forbids.
    if not ON_GPU:
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def device_microseconds(replay: Callable[[], object], _round: int) -> float:
    """do_bench flushes the L2 cache before each run, as a model's weights do between steps."""
    return 1e3 * triton.testing.do_bench(replay, warmup=2, rep=10, return_mode="median")


def compare(label: str, sides: dict[str, Callable[[], object]], gigabytes: float = 0) -> None:
    replays = {name: captured(work) for name, work in sides.items()}
    if not ON_GPU:
        return
    times = interleaved({name: partial(device_microseconds, replay) for name, replay in replays.items()}, 5)
    line = (
        f"{label}: {spread(times['ours'], 1)} us; "
        f"times faster than torch.compile {spread(ratios(times['torch'], times['ours']))}"
    )
    if "narrow" in times:
        line += f"; than the narrow tile {spread(ratios(times['narrow'], times['ours']))}"
    if gigabytes:  # A copy moves each byte twice.
        line += f"; share of bandwidth {spread([ratio / 2 for ratio in ratios(times['copy'], times['ours'])])}"
        line += f", {spread([1e6 * gigabytes / time for time in times['ours']], 0)} GB/s"
    print(line, flush=True)


def time_shape(width: int, taps: int, probes: int, token_counts: Sequence[int]) -> None:
    torch.compiler.reset()
    compiled_project, compiled_mean = (
        torch.compile(function, dynamic=False, disable=not ON_GPU) for function in (torch_project, torch_mean)
    )
    weights, most = torch.randn(taps, width, probes, device=DEVICE) / width**0.5, max(token_counts)
    packed, rounded = PackedWeights(weights, torch.bfloat16), weights.bfloat16()
    narrow = PackedWeights(weights, torch.bfloat16, Hardware.of(weights.device)._replace(shared_bytes=0))
    table = torch.zeros(max(most, PROMPT_TOKENS), probes, device=DEVICE)
    for tokens in token_counts:
        stacked = torch.randn(taps, tokens, width, device=DEVICE, dtype=torch.bfloat16)
        hidden, slots, spare = (
            [tap.clone() for tap in stacked],
            torch.randperm(most, device=DEVICE)[:tokens],
            torch.empty_like(stacked),
        )
        project(hidden, packed, slots, table)
        used = weights if terms_for(probes, torch.bfloat16) == 2 else rounded
        torch.testing.assert_close(table[slots].double(), token_scores(hidden, used.double()), atol=1e-3, rtol=0)
        sides: dict[str, Callable[[], object]] = {
            "ours": partial(project, hidden, packed, slots, table),
            "torch": partial(compiled_project, hidden, rounded, slots, table),
            "copy": partial(spare.copy_, stacked),
        }
        if packed.tiling_for(tokens) is not packed.tilings[0]:
            sides["narrow"] = partial(project, hidden, narrow, slots, table)
        compare(f"project {tokens} x {taps} x {width}, {probes} columns", sides, stacked.nbytes / 1e9)
    if taps == 1 and width <= 4096:  # Pooling does not depend on either.
        block_table = (
            torch.randperm(len(table) // BLOCK_SIZE, device=DEVICE).int().view(-1, PROMPT_TOKENS // BLOCK_SIZE)
        )
        regions = torch.tensor(
            [[row, 0, PROMPT_TOKENS, PROMPT_TOKENS, -1, 0, 0, 0] for row in range(len(block_table))],
            dtype=torch.int32,
            device=DEVICE,
        )
        sides = {
            "ours": partial(pool, table, block_table, BLOCK_SIZE, regions),
            "torch": partial(compiled_mean, table, block_table),
        }
        torch.testing.assert_close(sides["ours"](), sides["torch"](), atol=1e-4, rtol=0)
        compare(f"pool {len(regions)} prompts of {PROMPT_TOKENS}, {probes} columns", sides)


def launch_through_triton(launcher: Launcher, grid: tuple[int, int, int], key: Hashable, *arguments: Argument) -> None:
    launcher.kernel[grid](*arguments, **launcher.constants)


def time_launch() -> None:
    """The host's time in one call of `project`, as a decode step makes it. It needs a GPU."""
    packed = PackedWeights(torch.randn(4, 4096, 32, device=DEVICE), torch.bfloat16)
    hidden = list(torch.randn(4, 1, 4096, device=DEVICE, dtype=torch.bfloat16))
    step = partial(project, hidden, packed, torch.arange(1, device=DEVICE), torch.zeros(1, 32, device=DEVICE), 1)

    def host_microseconds(launch: Callable[..., None], _round: int) -> float:
        torch.cuda.synchronize()
        with patch.object(Launcher, "launch", launch):
            return 1e6 * seconds(lambda: [step() for _ in range(LAUNCHES)]) / LAUNCHES

    sides = {"direct": Launcher.launch, "triton": launch_through_triton}
    times = interleaved({name: partial(host_microseconds, launch) for name, launch in sides.items()}, 9)
    print(f"launch on the host: {spread(times['direct'], 1)} us; through Triton {spread(times['triton'], 1)} us")


class LlamaDecoderLayer(torch.nn.Linear):
    """A stand-in for vLLM's class, under its name: hooks accept only the layers that they know."""

    def forward(self, hidden_states: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        residual = hidden_states if residual is None else hidden_states + residual
        return super().forward(residual).tanh(), residual


class Decoder(torch.nn.Module):
    """A stand-in with vLLM's calling convention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(LlamaDecoderLayer(width, width) for _ in range(4))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden, residual = self.layers[0](hidden, None)
        for layer in self.layers[1:]:
            hidden, residual = layer(hidden, residual)
        return hidden + residual


@torch.no_grad()
def check_replay() -> None:
    """A graph captured once must follow new inputs and new strengths, with NaN in its padding rows."""
    model, inputs = Decoder(64).to(DEVICE), torch.zeros(8, 64, device=DEVICE)
    taps = install_taps(model, 4, [1, 4], torch.empty(16, 64, device=DEVICE))
    steering = Steering([AdditiveTransform({2: torch.randn(64)})], 16, torch.device(DEVICE))
    steering.hook_layers(model, 4)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "eager")
    replay = captured(partial(compiled, inputs))
    for _ in range(3):
        inputs.normal_()[6:] = torch.nan
        steering.strengths.random_(3)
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
    if ON_GPU:
        time_launch()
    # 256 probes of the default recipe have 257 columns.
    for shape in product((4096, 8192), (1, 4), (1, 16, 256, 257)) if ON_GPU else [(64, 1, 2)]:
        time_shape(*shape, (1, 64, 256, 4096, 16384) if ON_GPU else (1, 70))
