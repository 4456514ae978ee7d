"""Chooses how a model's residual stream is read and steered, or refuses the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn
from vllm.config import ParallelConfig, VllmConfig
from vllm.model_executor.models import interfaces
from vllm.model_executor.models.interfaces import EagleModelMixin, supports_eagle3

from . import architectures
from .architectures import is_one_of
from .hooks import SteerAtAuxState, Steering, install_taps


@dataclass
class Taps:
    """Either vLLM's aux hidden states, which each model makes whole itself, or the buffers of our hooks."""

    dtype: torch.dtype
    buffers: list[Tensor] = field(default_factory=list)
    aux_layers: list[int] = field(default_factory=list)  # Also a drafter's, and those that steering reads.
    ours: list[int] = field(default_factory=list)  # Places among those,
    drafters: list[int] = field(default_factory=list)

    def read(self, aux_states: Sequence[Tensor] | None) -> Sequence[Tensor]:
        if self.buffers:
            return self.buffers
        if aux_states is None or len(aux_states) != len(self.aux_layers):  # At the first step, or never.
            raise ValueError(f"vllm-probes asked the model for the inputs of layers {self.aux_layers}, and got others")
        return aux_states if len(self.ours) == len(aux_states) else [aux_states[place] for place in self.ours]


def attach(
    model: nn.Module,
    config: VllmConfig,
    taps: list[int],
    steering: Steering | None,
    drafter_reads_aux: bool,
    hook_buffer: Tensor | None,
) -> Taps:
    """Call it before compilation. `hook_buffer` shapes the hooks' buffers; None on a stage that scores nothing."""
    num_layers, dtype = config.model_config.hf_text_config.num_hidden_layers, config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    decoder = cast(EagleModelMixin, interfaces._get_decoder_holder(model))
    is_relayed = config.parallel_config.pipeline_parallel_size == 1 or getattr(
        decoder, "supports_aux_hidden_states_over_pp", False
    )
    has_aux = supports_eagle3(model) and hasattr(decoder, "aux_hidden_state_layers") and is_relayed
    is_sharded = any(getattr(module, "use_sequence_parallel", False) for module in model.modules())
    if is_sharded and (steering or not has_aux):
        raise ValueError(
            f"vllm-probes cannot {'steer' if steering else 'read'} {type(decoder).__name__} "
            "under sequence parallelism, where each rank has other tokens"
        )
    steers_at_aux = has_aux and is_one_of(decoder, architectures.STEERABLE_DECODERS)
    drafters = sorted(decoder.aux_hidden_state_layers) if drafter_reads_aux else []
    if has_aux:
        check_aux_states(decoder, num_layers, config.parallel_config, taps)
        layers = sorted({*taps, *drafters, *(steering.edits if steering and steers_at_aux else ())})
        _ask_for(model, decoder, layers, drafters)
        dtype = getattr(decoder, "aux_hidden_state_dtype", None) or dtype
        result = Taps(dtype, [], layers, list(map(layers.index, taps)), list(map(layers.index, drafters)))
    else:
        result = Taps(dtype, [] if hook_buffer is None else install_taps(model, num_layers, taps, hook_buffer))
    # After the taps: at a shared layer, scoring precedes steering.
    if steering and max(steering.edits) >= num_layers:
        raise ValueError(f"steering layer {max(steering.edits)} is out of range for a model of {num_layers} layers")
    if steering and steers_at_aux:
        vars(decoder)["_maybe_add_hidden_state"] = SteerAtAuxState(steering, decoder._maybe_add_hidden_state).add
    elif steering:
        steering.hook_layers(model, num_layers)
    return result


def _ask_for(model: object, decoder: EagleModelMixin, layers: list[int], already: list[int]) -> None:
    assert supports_eagle3(model)
    if already and type(decoder).__module__.startswith("vllm.model_executor.models.transformers"):
        model.set_aux_hidden_state_layers(tuple(sorted({*layers} - {*already})))  # Each call adds hooks.
        decoder._set_aux_hidden_state_layers(tuple(layers))
    else:
        model.set_aux_hidden_state_layers(tuple(layers))


def check_aux_states(decoder: object, num_layers: int, parallel: ParallelConfig, taps: list[int]) -> None:
    """Raises ValueError if this decoder is known to return something else than the whole stream at these taps."""
    replayed = getattr(decoder, "decoder_replay_start", num_layers)
    is_partial = parallel.tensor_parallel_size > 1 and not parallel.use_sequence_parallel_moe
    fault = None
    if 0 in taps and is_one_of(decoder, architectures.WITHOUT_FIRST_TAP):
        fault = "it does not return the first layer's input. Fit on other layers"
    elif num_layers in taps and is_one_of(decoder, architectures.WITHOUT_LAST_TAP):
        fault = "it does not return the last layer's output. Fit on other layers"
    elif replayed < num_layers and max(taps) >= replayed:
        fault = f"from layer {replayed} on, it computes only a prompt's last tokens. Fit on earlier ones, with --layers"
    elif is_partial and is_one_of(decoder, architectures.PARTIAL_DECODERS):
        fault = "under tensor parallelism it returns one rank's partial sums. Serve it with data and expert parallelism"
    if fault:
        raise ValueError(f"vllm-probes cannot read {type(decoder).__name__}: {fault}")
