"""Identifies a model by its weights, tokenizer and chat template, whatever the dtype or library version."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from torch import Tensor

from .files import digest, read_json
from .renderer import Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Only tensors that a checkpoint and a loaded model hold alike. Transformers renames some, so names
# are not hashed; it fuses experts, ties the head, and may drop other towers and draft layers.
_COVERED = re.compile(r"(?:^|\.)(?:(?:layers|h)\.(\d+)\..*(?:weight|bias)|(?:embed_tokens|wte)\.weight)$")
_SKIPPED = re.compile(r"expert|moe|router|(?:mlp|mixer)\.gate\.|vision|visual|audio|mtp|lora_")
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, 1024
_MAX_RAW_TENSORS = 2048
# A checkpoint's files, in order of preference. The last is Mistral's own layout.
_LAYOUTS = ("model.safetensors", "model*.safetensors", "pytorch_model*.bin", "consolidated*.safetensors")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Fingerprint(NamedTuple):
    """A part that is unknown is empty, and differs from nothing."""

    weights: str  # Two digests: rounded to bfloat16 directly, and through float16.
    tokenizer: str = ""
    template: str = ""
    raw: str = ""  # The bytes of tensors that only a checkpoint holds so: quantised ones, or all in Mistral's layout.

    def __str__(self) -> str:
        return ":".join(self if self.raw else self[:3])

    def differences(self, recorded: str) -> list[str]:
        theirs = Fingerprint(*recorded.split(":")[:4])
        differs = [
            bool(own and other) and not set(own.split("+")) & set(other.split("+"))
            for own, other in zip(self, theirs, strict=True)
        ]
        parts = {"weights": differs[0] or differs[3], "tokenizer": differs[1], "chat template": differs[2]}
        return [part for part, found in parts.items() if found]


def names_a_template(fingerprint: str | None) -> bool:
    """Whether the model that it was taken of has a chat template."""
    return Fingerprint(*(fingerprint or "").split(":")[:4]).template not in ("", digest(""))


def model_fingerprint(model: "PreTrainedModel", template: Renderer | None = None) -> Fingerprint:
    return Fingerprint(_weights_digests(model.named_parameters(), model.config), *_text_digests(template))


def checkpoint_fingerprint(
    name: str, config: "PreTrainedConfig", template: Renderer, revision: str | None = None, cache: str | None = None
) -> Fingerprint:
    """`name` is a folder, or a model on the Hugging Face Hub. Others, such as GGUF and S3, have no weights to hash."""
    files = checkpoint_files(name, revision, cache)
    is_mistral, tensors = any(file.name.startswith("consolidated") for file in files), dict(_tensors(files))
    weights = "" if is_mistral else _weights_digests(tensors.items(), config)
    packed = sorted(
        key for key, tensor in tensors.items() if tensor.ndim > 1 and (is_mistral or tensor.dtype not in _PLAIN_DTYPES)
    )
    samples = [
        _sample(tensors[key]).contiguous().view(torch.uint8).numpy().tobytes()
        for key in packed[:: len(packed) // _MAX_RAW_TENSORS + 1]
    ]
    if not weights and not samples:
        warnings.warn(
            f"the weights of {name} cannot be hashed, so only the canaries will notice other weights", stacklevel=2
        )
    return Fingerprint(weights, *_text_digests(template), digest(*samples) if samples else "")


def _weights_digests(tensors: Iterable[tuple[str, Tensor]], config: "PreTrainedConfig") -> str:
    num_layers, direct, through_half = config.get_text_config().num_hidden_layers, [], []
    for name, tensor in tensors:
        match = _COVERED.search(name)
        if match and not _SKIPPED.search(name) and int(match[1] or 0) < num_layers and tensor.ndim:
            values = _sample(tensor).float().cpu()
            direct.append(_bits(values))
            through_half.append(_bits(values.half() if tensor.is_floating_point() else values))  # Integers overflow.
    return f"{digest(*sorted(direct))}+{digest(*sorted(through_half))}" if direct else ""


def _sample(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    rows = rows.view(torch.uint8) if "float4" in str(rows.dtype) else rows
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1), :_SAMPLED_COLUMNS].flatten()


def _bits(values: Tensor) -> bytes:
    """Below float16's normal range, the dtypes do not agree on a value."""
    rounded = values.bfloat16()
    return rounded.where(rounded.abs() > 2**-13, 0).view(torch.int16).numpy().tobytes()


def _text_digests(template: Renderer | None) -> tuple[str, str]:
    if template is None:
        return "", ""
    return digest(json.dumps(sorted(template.vocabulary().items()))), digest(template.source.strip())


def checkpoint_files(name: str, revision: str | None = None, cache: str | None = None) -> list[Path]:
    if Path(name).is_dir():
        return _files_in(Path(name))
    if ":" in name or Path(name).exists():
        return []
    with suppress(OSError):  # Whichever layout is here already, so that no second one is downloaded.
        if files := _files_in(
            Path(
                snapshot_download(
                    name, revision=revision, cache_dir=cache, allow_patterns=["config.json"], local_files_only=True
                )
            )
        ):
            return files
    for layout in _LAYOUTS[1:]:
        if files := _files_in(local_folder(name, [layout, "model.safetensors.index.json"], revision, cache)):
            return files
    return []


def _files_in(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        files = [folder / file for file in set(read_json(index, _Index).weight_map.values())]
        if all(file.exists() for file in files):
            return files
    layouts = _LAYOUTS[2:] if index.exists() else _LAYOUTS  # Some shards are no checkpoint.
    return next((files for layout in layouts if (files := list(folder.glob(layout)))), [])


def _tensors(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Mapped, so only the sampled rows are read."""
    for file in files:
        if file.suffix == ".bin":
            yield from torch.load(file, "cpu", weights_only=True, mmap=True).items()
        else:
            with safe_open(file, "pt") as checkpoint:
                yield from ((key, checkpoint.get_tensor(key)) for key in checkpoint.keys())  # noqa: SIM118


def adapter_fingerprint(name: str) -> str:
    """Cheap enough for every request, and it follows files that are replaced in place."""
    config, weights = _adapter_files(name)
    states = [(each.st_ino, each.st_mtime_ns, each.st_size) for each in (config.stat(), weights.stat())]
    return _adapter_digest(config, weights, *states)


@cache
def _adapter_files(name: str) -> tuple[Path, Path]:
    folder = local_folder(name, ["adapter_*"])
    return folder / "adapter_config.json", next(folder.glob("adapter_model.safetensors"), folder / "adapter_model.bin")


@lru_cache(4096)
def _adapter_digest(config_file: Path, weights: Path, *states: tuple[int, int, int]) -> str:
    config = read_json(config_file, dict[str, object])
    scaling = repr([config.get(key) for key in ("r", "lora_alpha")] + [bool(config.get("use_rslora"))])
    return digest(scaling, weights.read_bytes())


def local_folder(name: str, patterns: list[str], revision: str | None = None, cache: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with disable_progress_bars():  # Loading the model has usually fetched these already.
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns))
