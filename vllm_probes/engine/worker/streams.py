"""Finds the residual stream in the arguments and results of vLLM's decoder layers."""

import inspect
from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn

from ...capture.decoder import decoder_layers
from .architectures import DEFERRING_LAYERS, WHOLE_LAYERS

Arguments = tuple[object, ...]
Keywords = Mapping[str, object]


class LayerStream:
    def __init__(self, layer: nn.Module) -> None:
        kind = type(layer)
        # The Transformers backend derives classes of its own from Transformers' layers.
        is_transformers = any(each.__module__.startswith("transformers") for each in kind.__mro__)
        if not (is_transformers or kind.__name__ in DEFERRING_LAYERS | WHOLE_LAYERS):
            raise ValueError(
                f"vllm-probes does not support {kind.__name__} here: it is not known that a hook on it sees the "
                "whole residual stream. --model-impl transformers may serve this model"
            )
        names = list(inspect.signature(layer.forward).parameters)
        self.hidden_index = 0 if is_transformers else names.index("hidden_states")
        self.residual_index = (
            names.index("residual") if not is_transformers and kind.__name__ in DEFERRING_LAYERS else None
        )

    def entering(self, args: Arguments, kwargs: Keywords) -> Tensor:
        hidden = _argument(args, kwargs, "hidden_states", self.hidden_index)
        residual = None if self.residual_index is None else _argument(args, kwargs, "residual", self.residual_index)
        return hidden if residual is None else hidden + residual

    def leaving(self, output: Tensor | tuple[Tensor, ...]) -> Tensor:
        if not isinstance(output, tuple):
            return output
        return output[0] if self.residual_index is None else output[0] + output[1]

    def shifted(self, args: Arguments, kwargs: Keywords, shift: Tensor) -> tuple[Arguments, dict[str, object]]:
        """The layer's arguments, with `shift` added to the stream."""
        hidden = _argument(args, kwargs, "hidden_states", self.hidden_index)
        hidden = (hidden + shift.view_as(hidden)).to(hidden.dtype)
        if "hidden_states" in kwargs:
            return args, {**kwargs, "hidden_states": hidden}
        return (*args[: self.hidden_index], hidden, *args[self.hidden_index + 1 :]), dict(kwargs)


def _argument(args: Arguments, kwargs: Keywords, name: str, index: int) -> Tensor:
    return cast(Tensor, args[index] if index < len(args) else kwargs.get(name))


def local_layer(model: nn.Module, num_layers: int, index: int) -> nn.Module:
    if index >= num_layers:
        raise ValueError(f"layer {index} is out of range for a model of {num_layers} layers")
    layer = decoder_layers(model, num_layers)[index]
    if type(layer).__name__ == "PPMissingLayer":
        raise ValueError(
            f"vllm-probes does not support pipeline parallelism here: layer {index} is on an earlier stage, "
            "and its hidden states cannot be relayed for this model or drafter"
        )
    return layer
