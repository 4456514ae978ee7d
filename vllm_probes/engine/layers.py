"""Finds the residual stream in the arguments and results of vLLM's decoder layers."""

import inspect
from typing import Any

from torch import Tensor, nn

from ..capture.decoder import decoder_layers


class LayerStream:
    """Most vLLM layers leave their last addition to the next layer's fused norm. The stream is then
    `hidden_states + residual`. Others, such as Granite's, pass a `residual` that is already included."""

    def __init__(self, layer: nn.Module) -> None:
        names = list(inspect.signature(layer.forward).parameters)
        if "hidden_states" not in names:
            raise ValueError(f"vllm-probes cannot find the hidden states of {type(layer).__name__}")
        self.hidden_index = names.index("hidden_states")
        # Only a layer that defers its addition must treat the first layer's missing residual apart.
        defers = "residual" in names and "residual is None" in inspect.getsource(type(layer).forward)
        self.residual_index = names.index("residual") if defers else None

    def entering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        hidden = _argument(args, kwargs, "hidden_states", self.hidden_index)
        residual = None if self.residual_index is None else _argument(args, kwargs, "residual", self.residual_index)
        return hidden if residual is None else hidden + residual

    def leaving(self, output: Any) -> Tensor:
        if not isinstance(output, tuple):
            return output
        return output[0] if self.residual_index is None else output[0] + output[1]

    def shifted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], shift: Tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The layer's arguments, with `shift` added to the stream."""
        hidden = _argument(args, kwargs, "hidden_states", self.hidden_index)
        hidden = (hidden + shift.view_as(hidden)).to(hidden.dtype)
        if "hidden_states" in kwargs:
            return args, {**kwargs, "hidden_states": hidden}
        return (*args[: self.hidden_index], hidden, *args[self.hidden_index + 1 :]), kwargs


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str, index: int) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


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
