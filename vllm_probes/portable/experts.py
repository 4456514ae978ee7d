"""A mixture of experts in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

# gpt-oss's, which vLLM's kernels fix too.
CLAMP, SHARPNESS = 7.0, 1.702


def _gated(activate: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def apply(projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return activate(gate) * up

    return apply


def _clamped_swiglu(projected: Tensor) -> Tensor:
    """Gates and values alternate here."""
    gate, up = projected.unflatten(-1, (-1, 2)).clamp(max=CLAMP).unbind(-1)
    return silu(SHARPNESS * gate) / SHARPNESS * (1 + up.clamp(min=-CLAMP))


# By vLLM's names. These are all that its CPU experts accept.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(silu),
    "gelu": _gated(gelu),
    "gelu_tanh": _gated(lambda gate: gelu(gate, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda projected: relu(projected).square(),
}


def mix_experts(
    out: Tensor,
    input: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    act: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    """input: [tokens, H]; w13 and w2: each expert's two projections; topk_*: [tokens, experts a token]."""
    mixed = torch.zeros_like(input)
    for expert in topk_ids.unique().tolist():
        tokens, ranks = (topk_ids == expert).nonzero(as_tuple=True)
        projected = linear(input[tokens], w13[expert], None if w13_bias is None else w13_bias[expert])
        result = linear(ACTIVATIONS[act](projected), w2[expert], None if w2_bias is None else w2_bias[expert])
        if not skip_weighted:  # Otherwise vLLM has weighted the input.
            result *= topk_weights[tokens, ranks, None]
        mixed.index_add_(0, tokens, result)
    out.copy_(mixed)


def leave_unpacked(weight: Tensor, isa: str) -> Tensor:
    return weight
