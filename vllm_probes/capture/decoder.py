"""Finds the decoder layers of a Transformers or vLLM model."""

import re

from torch import nn


def decoder_layers(model: nn.Module, num_layers: int) -> nn.ModuleList:
    for name, module in model.named_modules():
        is_stack = isinstance(module, nn.ModuleList) and len(module) == num_layers
        if (
            is_stack
            and re.search(r"(^|\.)(layers|h|blocks)$", name)
            and not re.search("vision|visual|audio|encoder", name)
        ):
            return module
    raise ValueError(f"unknown architecture: {type(model).__name__} has no list of {num_layers} decoder layers")
