"""Policies for timing: random probes of the default recipe's shape, whose decisions are fixed by their bias."""

from pathlib import Path

import torch
import yaml
from transformers import AutoConfig

from vllm_probes import Probe, ProbeSet


def write_policy(folder: Path, model: str, probes: int, **content: object) -> Path:
    """No probe fires. Unless `content` says otherwise, each has a route, which is checked for every prompt."""
    config, generator = AutoConfig.from_pretrained(model), torch.Generator().manual_seed(0)
    layers = sorted({config.num_hidden_layers * fifth // 5 for fifth in (1, 2, 3, 4)})

    def vectors() -> dict[int, torch.Tensor]:
        return {layer: torch.randn(config.hidden_size, generator=generator) / 1000 for layer in layers}

    focus = vectors()  # Probes that are fitted together share it.

    def probe() -> Probe:
        shape = config.model_type, "layer_input", "focus", layers
        return Probe(*shape, vectors(), -1e4, span="last_user", window=12, focus=focus, header=True)

    names = [f"p{index}" for index in range(probes)]
    ProbeSet({name: probe() for name in names}).save(folder)
    routes = [{"name": name, "when": name, "respond": "No."} for name in names]
    (folder / "policy.yaml").write_text(yaml.safe_dump({"probes": ".", "routes": routes} | content))
    return folder / "policy.yaml"
