"""Hooks on decoder layers: taps, for models that offer no aux hidden states, and steering.

A CUDA graph replays tensor operations and skips Python. So no hook branches on data, and each uses
only buffers that never move. They need torch alone, so that a bare GPU machine can check them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...core.transforms import Transform
from .streams import Arguments, Keywords, LayerStream, local_layer


class TapHook:
    def __init__(self, layer: nn.Module, buffer: Tensor) -> None:
        self.stream, self.buffer = LayerStream(layer), buffer

    def before(self, layer: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        self._copy(self.stream.entering(args, kwargs))

    def after(self, layer: nn.Module, args: Arguments, output: Tensor | tuple[Tensor, ...]) -> None:
        self._copy(self.stream.leaving(output))

    def _copy(self, hidden: Tensor) -> None:
        rows = hidden.flatten(0, -2)
        self.buffer[: rows.shape[0]].copy_(rows)


def install_taps(model: nn.Module, num_layers: int, taps: list[int], like: Tensor) -> list[Tensor]:
    """Returns one buffer a tap, shaped `like`: [most tokens in a step, H]. Call it before compilation."""
    buffers = []
    for tap in taps:
        layer = local_layer(model, num_layers, tap - (tap == num_layers))
        # NaN, so that a graph which lacks the hooks fails every request instead of scoring zeros.
        hook = TapHook(layer, torch.full_like(like, torch.nan))
        if tap == num_layers:
            layer.register_forward_hook(hook.after)
        else:
            layer.register_forward_pre_hook(hook.before, with_kwargs=True)
        buffers.append(hook.buffer)
    return buffers


class Steering:
    """Every transform's edit at every layer. `strengths` [tokens, transforms] says where; zero leaves a token alone."""

    def __init__(self, transforms: Sequence[Transform], max_tokens: int, device: torch.device) -> None:
        self.strengths = torch.zeros(max_tokens, len(transforms), device=device)
        self.edits: dict[int, list[tuple[int, Transform, Tensor]]] = {}  # By layer.
        for index, transform in enumerate(transforms):
            for layer, direction in transform.directions.items():
                self.edits.setdefault(layer, []).append((index, transform, direction.to(device)))

    def shift(self, layer: int, stream: Tensor) -> Tensor:
        rows = before = stream.flatten(0, -2).float()
        for index, transform, direction in self.edits[layer]:
            rows = rows + transform.shift(rows, direction, self.strengths[: rows.shape[0], index : index + 1])
        return (rows - before).view_as(stream)

    def hook_layers(self, model: nn.Module, num_layers: int) -> None:
        for index in self.edits:
            layer = local_layer(model, num_layers, index)
            layer.register_forward_pre_hook(SteerHook(self, index, LayerStream(layer)).before, with_kwargs=True)


class SteerHook:
    def __init__(self, steering: Steering, index: int, stream: LayerStream) -> None:
        self.steering, self.index, self.stream = steering, index, stream

    def before(self, layer: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, dict[str, object]]:
        return self.stream.shifted(args, kwargs, self.steering.shift(self.index, self.stream.entering(args, kwargs)))


class SteerAtAuxState:
    """Replaces a decoder's `_maybe_add_hidden_state`, which completes the stream where layers pass partial sums."""

    def __init__(
        self, steering: Steering, stock: Callable[[list[Tensor], int, Tensor, Tensor | None], list[Tensor]]
    ) -> None:
        self.steering, self.stock = steering, stock

    def add(self, states: list[Tensor], layer: int, hidden: Tensor, residual: Tensor | None) -> list[Tensor]:
        states = self.stock(states, layer, hidden, residual)
        if layer in self.steering.edits:
            whole = hidden if residual is None else residual  # Each rank has all of this one.
            whole.add_(self.steering.shift(layer, states[-1]))
        return states
