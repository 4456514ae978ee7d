"""Launches the kernels on a stand-in for Triton's GPU driver, directly and through Triton's launcher.

The kernels are really compiled, for an H100, but never run. Triton must not be interpreting, so `test_launch.py`
runs this in a process of its own. It prints one JSON line a launch.
"""

import json
import random
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from vllm_probes_kernels.launch import Argument, Launcher
from vllm_probes_kernels.pool import pool, pool_kernel
from vllm_probes_kernels.project import PackedWeights, compile_tilings, project, project_kernel
from vllm_probes_kernels.tiles import Hardware

H100 = Hardware(132, 227 * 1024)
Case = tuple[str, Callable[[], object]]


class RecordingDriver:
    def __init__(self) -> None:
        self.device = self.stream = self.loads = self.bindings = 0
        self.launches: list[object] = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": H100.shared_bytes},
            load_binary=self.load_binary,
            unload_module=lambda module: None,
        )

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return self.stream

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def load_binary(self, *_: object) -> tuple[int, int, int, int, int]:
        """Module, function, registers, spills and most threads. Each load gets a function handle of its own."""
        self.loads += 1
        return self.loads, self.loads, 0, 0, 1024

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        # Grid, stream, function and its metadata; then three arguments for profilers; then the kernel's own.
        return lambda *arguments: self.launches.append(comparable((*arguments[:6], *arguments[9:])))

    def note_binding(self, *_: object, **__: object) -> None:
        self.bindings += 1


def comparable(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(comparable, value))
    return (value.dtype, value.data_ptr()) if isinstance(value, Tensor) else value


def misaligned(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


def with_row_stride(tensor: Tensor, stride: int) -> Tensor:
    """Of one row, so any stride is valid."""
    return tensor.as_strided(tensor.shape, (stride, 1))


def project_cases() -> Iterator[Case]:
    weights = PackedWeights(torch.ones(2, 16, 1), torch.float16, H100)
    row, slots, table = torch.zeros(1, 16).half(), torch.zeros(2, dtype=torch.int64), torch.zeros(4, 1)

    def run(second_tap: Tensor = row, slots: Tensor = slots, table: Tensor = table, tokens: int = 1) -> None:
        project([row, second_tap], weights, slots, table, tokens)

    for tokens in (1, 2, 16, 100_000, 2**31):
        yield f"{tokens} tokens", partial(run, tokens=tokens)
    for stride in (1, 17, 32):
        yield f"row stride {stride}", partial(run, with_row_stride(row, stride))
    yield "misaligned tap", partial(run, misaligned(row))
    yield "misaligned slots", partial(run, slots=misaligned(slots))
    yield "int32 slots", partial(run, slots=slots.int())
    yield "misaligned table", partial(run, table=misaligned(table))


def pool_cases() -> Iterator[Case]:
    table, blocks, regions = torch.zeros(4, 1), torch.zeros(1, 2).int(), torch.zeros(1, 8).int()
    for stride in (1, 2, 16, 2**31):
        yield f"block table stride {stride}", partial(pool, table, with_row_stride(blocks, stride), 16, regions)
    yield "int64 block table", partial(pool, table, blocks.long(), 16, regions)
    yield "misaligned regions", partial(pool, table, blocks, 16, misaligned(regions))
    yield "another block size", partial(pool, table, blocks, 32, regions)


def main() -> None:
    gpu, rng, launch_directly = RecordingDriver(), random.Random(0), Launcher.launch
    driver.set_active(gpu)
    project_kernel.add_pre_run_hook(gpu.note_binding)
    pool_kernel.add_pre_run_hook(gpu.note_binding)
    report: dict[str, object] = {}

    def launch_both_ways(launcher: Launcher, grid: tuple[int, int, int], key: Hashable, *arguments: Argument) -> None:
        bindings = gpu.bindings
        launch_directly(launcher, grid, key, *arguments)
        report["is_direct"] = gpu.bindings == bindings
        launcher.kernel[grid](*arguments, **launcher.constants)
        report["is_same"] = len(gpu.launches) == 2 and gpu.launches[0] == gpu.launches[1]
        gpu.launches.clear()

    def record(phase: str, cases: list[Case]) -> None:
        for name, run in rng.sample(cases, len(cases)):
            gpu.stream += 1
            run()
            print(json.dumps({"phase": phase, "case": name} | report))

    cases = [*project_cases(), *pool_cases()]
    wide, table = PackedWeights(torch.ones(1, 64, 65), torch.float16, H100), torch.zeros(1, 65)
    step = partial(project, [torch.zeros(1, 64).half()], wide, torch.zeros(1, dtype=torch.int64), table)
    with patch.object(Launcher, "launch", launch_both_ways):
        record("first", cases)
        record("again", cases)
        compile_tilings(wide, table)
        record("compiled ahead", [("narrow", partial(step, 1)), ("wide", partial(step, 8192))])
        gpu.device = 1
        record("other device", cases[:1])


if __name__ == "__main__":
    main()
