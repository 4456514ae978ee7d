"""The short causal convolution of LFM2, Mamba2 and Gated DeltaNet layers, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """inputs: [..., channels, width - 1 + tokens]; weight: [channels, width]. Returns [..., channels, tokens]."""
    outputs = (inputs.unfold(-1, weight.shape[1], 1).float() * weight[:, None]).sum(-1)
    if bias is not None:
        outputs += bias[:, None]
    return (silu(outputs) if activation else outputs).to(inputs.dtype)


def convolve_next_tokens(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int = 0,
) -> Tensor:
    """x: [requests, channels]. `conv_state` [slots, channels, width - 1] holds each request's latest inputs."""
    if conv_state_indices is None or conv_state.shape[2] != weight.shape[1] - 1:
        raise NotImplementedError("on a CPU, LFM2 and Mamba2 layers do not support speculation")
    slots = conv_state_indices.flatten().long()
    inputs = torch.cat((conv_state[slots], x[:, :, None].to(conv_state.dtype)), -1)
    is_real = slots != pad_slot_id
    conv_state[slots[is_real]] = inputs[is_real, :, 1:]
    return convolve(inputs, weight, bias, activation)[:, :, 0].to(x.dtype)


def leave_unpacked(weight: Tensor) -> Tensor:
    """vLLM flattens a weight to [channels, width] to pack it for its C++ kernel. This gives its shape back."""
    return weight[:, None]
