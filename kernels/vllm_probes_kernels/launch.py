"""Launches a compiled kernel directly, skipping Triton's binding, specialisation and cache lookup."""

from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter

import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

Argument = Tensor | int | tuple[Tensor, ...] | tuple[int, ...]
_dtype, _misalignment = attrgetter("dtype"), (15).__and__


def pointers_key(tensors: Sequence[Tensor]) -> tuple[Hashable, ...]:
    """All that Triton compiles into a kernel about tensors: their dtypes, and their alignment to 16 bytes."""
    return *map(_dtype, tensors), *map(_misalignment, map(Tensor.data_ptr, tensors))


class Launcher:
    """One kernel with one set of constants: its constexprs, which come last, and options such as `num_warps`."""

    def __init__(self, kernel: triton.KernelInterface, constants: Mapping[str, int]) -> None:
        self.kernel, self.constants = kernel, constants
        self._is_interpreted = not isinstance(kernel, triton.JITFunction)
        # A compiled kernel takes every argument by position, constexprs too.
        self._constexprs = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self._compiled: dict[Hashable, CompiledKernel] = {}

    def launch(self, grid: tuple[int, int, int], key: Hashable, *arguments: Argument) -> None:
        """Runs on the current device and stream. The first launch with each `key` goes through Triton's launcher.

        `key` must differ wherever Triton would compile another kernel: in the `pointers_key`, or in whether
        an integer fits 32 bits, is 1, or is a multiple of 16. `do_not_specialize` waives only the last two.
        """
        if self._is_interpreted:
            self.kernel[grid](*arguments, **self.constants)
            return
        key = driver.active.get_current_device(), key  # A compiled kernel is loaded on one device.
        compiled = self._compiled.get(key)
        if compiled is None:
            self._compiled[key] = self.kernel[grid](*arguments, **self.constants)
        else:
            compiled[grid](*arguments, *self._constexprs)
