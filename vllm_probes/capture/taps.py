"""Reads the residual stream of a Transformers model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .decoder import decoder_layers
from .onednn import OneDnnLinear

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Arguments = tuple[tuple[Tensor, ...], dict[str, Tensor]]

# True during a read-only pass, which gates and position counters must ignore.
IS_READING: ContextVar[bool] = ContextVar("vllm_probes_reading", default=False)


class StopForward(Exception):
    """Raised by a hook that has all that it needs."""


@contextmanager
def watching(
    model: "PreTrainedModel", tap: int, see: Callable[[Tensor], Tensor | None], first: bool = True
) -> Iterator[None]:
    """Calls `see` with the stream at a tap, [B, T, H]. What it returns, if anything, replaces the stream.

    Readers go `first`, so they see a tap before it is steered. Other threads' passes are left alone.
    """
    layers, thread = decoder_layers(model, model.config.get_text_config().num_hidden_layers), get_ident()
    if not 0 <= tap <= len(layers):
        raise ValueError(f"layer {tap} is out of range for a model of {len(layers)} layers")

    def before(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Arguments | None:
        if get_ident() != thread or (new := see(args[0] if args else kwargs["hidden_states"])) is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": new})

    def after(layer: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> object:
        if get_ident() != thread or (new := see(output[0] if isinstance(output, tuple) else output)) is None:
            return None
        return (new, *output[1:]) if isinstance(output, tuple) else new

    if tap < len(layers):
        handle = layers[tap].register_forward_pre_hook(before, with_kwargs=True, prepend=first)
    else:
        handle = layers[-1].register_forward_hook(after, prepend=first)
    with handle:
        yield


@contextmanager
def collecting(model: "PreTrainedModel", taps: list[int], done: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Calls `done` with all the taps' streams, in each forward pass, as soon as the deepest is reached."""
    found: dict[int, Tensor] = {}

    def collector(tap: int) -> Callable[[Tensor], None]:
        def see(hidden: Tensor) -> None:
            found[tap] = hidden
            if tap == max(taps):
                done([found.pop(each) for each in taps])

        return see

    with ExitStack() as hooks:
        for tap in taps:
            hooks.enter_context(watching(model, tap, collector(tap)))
        yield


def read_taps(
    model: "PreTrainedModel", taps: list[int], input_ids: Tensor, linear: OneDnnLinear | None = None, **inputs: object
) -> list[Tensor]:
    """One forward pass that stops at the deepest tap. Returns taps x [B, T, H]."""
    hidden: list[Tensor] = []

    def done(streams: list[Tensor]) -> None:
        hidden.extend(streams)
        raise StopForward

    with ExitStack() as stack:
        stack.callback(IS_READING.reset, IS_READING.set(True))
        stack.callback(_restore_training, [module for module in model.modules() if module.training])
        model.eval()
        for context in (torch.no_grad(), collecting(model, taps, done), suppress(StopForward)):
            stack.enter_context(context)
        if model.device.type == "cpu" and torch.backends.mkldnn.is_available():
            stack.enter_context(linear or OneDnnLinear(packs=False))
        model(input_ids=input_ids.to(model.device), **{"use_cache": False} | inputs)
    return hidden


def _restore_training(modules: list[nn.Module]) -> None:
    for module in modules:
        module.training = True
