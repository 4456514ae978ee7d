"""Makes vLLM's sampling kernel affordable under Triton's interpreter."""

from collections.abc import Callable

import triton
from torch import Tensor


class WholeRowLaunch:
    """Runs the kernel as one program per row: the interpreter pays per program."""

    def __init__(self, kernel: triton.KernelInterface) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        def launch(*args: object, **kwargs: object) -> None:
            block_maxima, vocab_size = args[2], args[-1]
            assert isinstance(block_maxima, Tensor)
            block_maxima.fill_(float("-inf"))
            self.kernel[grid[0], 1](*args, **kwargs | {"BLOCK_SIZE": triton.next_power_of_2(vocab_size)})

        return launch
