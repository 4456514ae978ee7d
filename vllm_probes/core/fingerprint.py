"""Identifies a model by its weights, tokenizer and chat template, whatever the dtype or library version."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open

from .files import digest, read_json
from .renderer import Renderer

# Only tensors that a checkpoint and a loaded model hold alike. Transformers renames some, so names
# are not hashed; it fuses experts, ties the head, and may drop other towers and draft layers.
_COVERED = re.compile(r"(?:^|\.)(?:(?:layers|h)\.(\d+)\..*(?:weight|bias)|(?:embed_tokens|wte)\.weight)$")
_SKIPPED = re.compile(r"expert|moe|router|mlp\.gate\.|vision|visual|audio|mtp|lora_")
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, 1024


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Fingerprint(NamedTuple):
    weights: str  # Two digests: rounded to bfloat16 directly, and through float16.
    tokenizer: str = ""  # Empty when unknown.
    template: str = ""

    def __str__(self) -> str:
        return ":".join(self)

    def differences(self, recorded: str) -> list[str]:
        weights, tokenizer, template = (recorded.split(":") + ["", ""])[:3]
        differs = {
            "weights": not set(weights.split("+")) & set(self.weights.split("+")),
            "tokenizer": self.tokenizer not in ("", tokenizer) and tokenizer != "",
            "chat template": self.template not in ("", template) and template != "",
        }
        return [part for part, found in differs.items() if found]


def _fingerprint(tensors: Iterable[tuple[str, Any]], config: Any, template: Renderer | None) -> Fingerprint:
    num_layers, samples = config.get_text_config().num_hidden_layers, []
    for name, tensor in tensors:
        match = _COVERED.search(name)
        if match and not _SKIPPED.search(name) and int(match[1] or 0) < num_layers and tensor.ndim:
            rows = tensor.detach().reshape(-1, tensor.shape[-1])
            samples.append(rows[:: max(len(rows) // _SAMPLED_ROWS, 1), :_SAMPLED_COLUMNS].float().flatten().cpu())
    if not samples:
        raise ValueError("cannot fingerprint this model: found no decoder layers among its weights")
    values, digests = torch.cat(samples), []
    for rounded in (values.bfloat16(), values.half().bfloat16()):
        # Below float16's normal range, the dtypes do not agree on a value.
        bits = rounded.where(rounded.abs() > 2**-13, 0).view(torch.int16).split([len(sample) for sample in samples])
        digests.append(digest(*sorted(piece.numpy().tobytes() for piece in bits)))
    if template is None:
        return Fingerprint("+".join(digests))
    vocabulary = json.dumps(sorted(template.vocabulary().items()))
    return Fingerprint("+".join(digests), digest(vocabulary), digest(template.source.strip()))


def model_fingerprint(model: Any, template: Renderer | None = None) -> Fingerprint:
    return _fingerprint(model.named_parameters(), model.config, template)


def checkpoint_fingerprint(
    name: str, config: Any, template: Renderer, revision: str | None = None, cache: str | None = None
) -> Fingerprint:
    """`name` is a folder, or a model on the Hugging Face Hub."""
    folder = local_folder(name, ["model*.safetensors", "model.safetensors.index.json"], revision, cache)
    return _fingerprint(_checkpoint_tensors(name, folder), config, template)


def _checkpoint_tensors(name: str, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    index = folder / "model.safetensors.index.json"
    files = set(read_json(index, _Index).weight_map.values()) if index.exists() else {"model.safetensors"}
    for file in files:
        if not (folder / file).exists():
            raise ValueError(f"cannot fingerprint {name}: it has no {file}")
        with safe_open(folder / file, "pt") as checkpoint:  # Mapped, so only the sampled rows are read.
            yield from ((key, checkpoint.get_tensor(key)) for key in checkpoint.keys())  # noqa: SIM118


def adapter_fingerprint(name: str) -> str:
    folder = local_folder(name, ["adapter_*"])
    config = read_json(folder / "adapter_config.json", dict[str, object])
    scaling = repr([config.get(key) for key in ("r", "lora_alpha")] + [bool(config.get("use_rslora"))])
    return digest(scaling, (folder / "adapter_model.safetensors").read_bytes())


def local_folder(name: str, patterns: list[str], revision: str | None = None, cache: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with disable_progress_bars():  # Loading the model has usually fetched these already.
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns))
