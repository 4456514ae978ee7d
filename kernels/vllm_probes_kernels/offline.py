"""Compiles the kernels for a GPU that is not there, and reports what the compiler made.

Run `python -m vllm_probes_kernels.offline`, without TRITON_INTERPRET: one JSON line a variant.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .launch import Launcher
from .pool import pool_launcher
from .project import PackedWeights
from .tiles import Hardware

_POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
_GPUS = {80: Hardware(108, 163 * 1024), 90: Hardware(132, 227 * 1024)}  # A100 and H100, by architecture.

Report = dict[str, str | int | None]


def _inspect(launcher: Launcher, types: Sequence[str | tuple[str, ...]], arch: int) -> Report:
    kernel, constants = launcher.kernel, launcher.constants
    options = {name: value for name, value in constants.items() if name.startswith("num_")}
    constexprs = {name: value for name, value in constants.items() if name not in options}
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constexprs)], strict=True))
    # What a launch would find: aligned tensors, and row strides that are multiples of 16.
    aligned: list[tuple[int, ...]] = []
    for index, kind in enumerate(types):
        if isinstance(kind, tuple):
            aligned += [(index, item) for item in range(len(kind))]
        elif kind.startswith("*"):
            aligned.append((index,))
    source = ASTSource(kernel, signature, constexprs, {path: [["tt.divisibility", 16]] for path in aligned})
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    resources = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    ptx = compiled.asm["ptx"]
    return {
        "arch": arch,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(resources["REG"]),
        "spilled_bytes": int(resources["STACK"]),
        "matmul": next((op for op in ("wgmma", "mma.sync") if op in ptx), None),
        "vector_loads": bool(re.search(r"cp\.async\.cg|ld\.global\S*\.v4", ptx)),
    }


def variants() -> Iterator[Report]:
    """Every tile shape that the launchers can choose, for sm_80 and sm_90."""
    shapes = [(1, 4096, 1), (4, 4096, 16), (2, 2880, 32), (4, 4096, 257), (4, 8192, 1024)]  # taps, hidden, probes
    for arch, (taps, hidden, probes), dtype in product(_GPUS, shapes, _POINTERS):
        values = _POINTERS[dtype]
        types = ((values,) * taps, ("i32",) * taps, values, "*fp32", "*i64", "*fp32", "*fp32", "*i32", "i32", "i32")
        label: Report = {"kernel": "project", "dtype": str(dtype), "taps": taps, "hidden": hidden, "probes": probes}
        tilings = PackedWeights(torch.ones(taps, hidden, probes), dtype, _GPUS[arch]).tilings
        for name, tiling in zip(("narrow", "wide"), tilings, strict=False):
            label |= {"tile": name, "tile_probes": tiling.launcher.constants["BLOCK_P"]}
            yield label | _inspect(tiling.launcher, types, arch)
    for arch, probes in product(_GPUS, (1, 2, 3, 1024)):
        label = {"kernel": "pool", "probes": probes}
        yield label | _inspect(pool_launcher(probes, 16), ("*fp32", "*i32", "*i32", "*fp32", "i32"), arch)


if __name__ == "__main__":
    for variant in variants():
        print(json.dumps(variant), flush=True)
