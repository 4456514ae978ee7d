"""Faster float32 layers on a CPU. PyTorch sends them to MKL, which is slow on AMD processors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MAX_PACKED_BYTES = 2 << 30


class OneDnnLinear(TorchFunctionMode):
    """Keeps a copy of each weight in oneDNN's own layout, so it must not outlive a change to the model."""

    def __init__(self, packs: bool) -> None:
        super().__init__()
        self.packed: dict[Tensor, Tensor] = {}
        self.room = MAX_PACKED_BYTES if packs else 0

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is nn.functional.linear and len(args) == 3:
            inputs, weight, bias = args
            if inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32:
                if weight not in self.packed and isinstance(weight, nn.Parameter) and weight.nbytes <= self.room:
                    self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
                    self.room -= weight.nbytes
                return torch.ops.mkldnn._linear_pointwise(inputs, self.packed.get(weight, weight), bias, "none", [], "")
        return function(*args, **kwargs or {})
