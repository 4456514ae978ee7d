"""A policy file together with the probes and vectors that it names."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..core.columns import Columns
from ..core.files import digest, read_arrays
from ..core.readout import Readout
from ..core.spec import ProbeSpec
from ..core.storage import load_probes
from .decider import Decider
from .schema import MonitorEntry, PolicyFile, read_policy_file, suggestion

BASE = "base"
MAX_PROBES = 1024


@dataclass(eq=False)
class Policy:
    path: Path
    file: PolicyFile
    probe_sets: dict[str, dict[str, ProbeSpec]]  # BASE first, then each adapter that has its own.
    vectors: list[dict[int, np.ndarray]]  # One per `steer` entry: layer to direction.
    folders: dict[str, Path]  # By probe set.
    vector_files: list[Path]

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        path = Path(path).absolute()  # Not resolved: a mounted file is a link that gets swapped.
        file = read_policy_file(path)
        try:
            if BASE in file.adapters:
                raise ValueError(f"adapters: the name '{BASE}' is reserved")
            places = {BASE: file.probes} | {name: place for name, place in file.adapters.items() if place != BASE}
            folders = {name: _probes_folder(place, path.parent) for name, place in places.items()}
            vector_files = [path.parent / entry.vectors for entry in file.steer]
            probe_sets = {name: load_probes(folder) for name, folder in folders.items()}
            policy = cls(path, file, probe_sets, list(map(_read_vectors, vector_files)), folders, vector_files)
            policy._check()
        except (ValueError, OSError) as error:
            raise ValueError(f"{path}: {error}") from None
        return policy

    def _check(self) -> None:
        if len(self.all_probes) > MAX_PROBES:
            raise ValueError(f"{len(self.all_probes)} probes exceed the limit of {MAX_PROBES}")
        for owner, probes in self.probe_sets.items():
            where = "" if owner == BASE else f" for adapter '{owner}'"
            for section in ("routes", "steer", "monitors"):
                for index, entry in enumerate(getattr(self.file, section)):
                    place = f"{section}[{index}].when (in '{entry.name}')"
                    names = list(entry.predicate.names())
                    if unknown := [name for name in names if name not in probes]:
                        raise ValueError(
                            f"{place}: unknown probe '{unknown[0]}'{where}{suggestion(unknown[0], list(probes))}"
                        )
                    watching = [name for name in names if probes[name].span == "response"]
                    if watching and not isinstance(entry, MonitorEntry):
                        raise ValueError(f"{place}: '{watching[0]}' reads the response, so only a monitor can use it")
                    if not watching and isinstance(entry, MonitorEntry):
                        raise ValueError(f"{place}: a monitor needs a probe fitted with --on response")
        known = list(dict.fromkeys(name for probes in self.probe_sets.values() for name in probes))
        if unknown := [name for name in self.file.offset if name not in known]:
            raise ValueError(f"offset: unknown probe '{unknown[0]}'{suggestion(unknown[0], known)}")
        width = self.columns.weights.shape[1]
        for entry, vectors in zip(self.file.steer, self.vectors, strict=True):
            if any(vector.shape[-1:] != (width,) for vector in vectors.values()):
                raise ValueError(f"{entry.vectors} must hold vectors of the probes' width, {width}")
            if entry.transform == "additive" and any(vector.size != width for vector in vectors.values()):
                raise ValueError(f"{entry.vectors} must hold one vector a layer for an additive transform")

    @property
    def probes(self) -> dict[str, ProbeSpec]:
        return self.probe_sets[BASE]

    @property
    def all_probes(self) -> list[ProbeSpec]:
        return [probe for probes in self.probe_sets.values() for probe in probes.values()]

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.all_probes)

    @cached_property
    def response_columns(self) -> list[int]:
        return [self.columns.of(probe)[0] for probe in self.all_probes if probe.span == "response"]

    def probe_set(self, adapter: str | None) -> str:
        """The key in `probe_sets` that serves this LoRA adapter."""
        if adapter is not None and adapter not in self.file.adapters:
            raise ValueError(f"the policy's `adapters` has no entry for the LoRA adapter '{adapter}'")
        return adapter if adapter in self.probe_sets else BASE

    @cached_property
    def deciders(self) -> dict[str, Decider]:
        deciders = {}
        for owner, probes in self.probe_sets.items():
            readout = Readout.of(probes, self.columns)
            biases = {name: probe.bias + self.file.offset.get(name, 0.0) for name, probe in probes.items()}
            watched = [name for name, probe in probes.items() if probe.span == "response"]
            deciders[owner] = Decider(self.file, readout, biases, watched)
        return deciders

    @cached_property
    def engine_digest(self) -> str:
        """Covers what the workers load at start-up, and so what an edit cannot change while serving."""
        directions = [
            f"{owner}/{name}/{probe.direction_digest()}"
            for owner, probes in self.probe_sets.items()
            for name, probe in probes.items()
        ]
        steering = [
            digest(
                entry.transform,
                str(entry.preserve_norm),
                str(sorted(vectors)),
                *(vectors[layer].tobytes() for layer in sorted(vectors)),
            )
            for entry, vectors in zip(self.file.steer, self.vectors, strict=True)
        ]
        return digest(*directions, *steering)

    @cached_property
    def digest(self) -> str:
        """Covers what the policy does, not its layout or where its files lie, so replicas agree on it."""
        meaning = self.file.model_dump(
            exclude={"probes": True, "steer": {"__all__": {"vectors"}}}, exclude_defaults=True
        )
        meaning["adapters"] = {name: place == BASE for name, place in self.file.adapters.items()}
        biases = [probe.bias for probe in self.all_probes]
        return digest(json.dumps([meaning, biases], sort_keys=True), self.engine_digest)


def _probes_folder(place: str, beside: Path) -> Path:
    if not place.startswith("hf://"):
        return beside / Path(place).expanduser()
    from huggingface_hub import snapshot_download  # Slow to import, and most policies do not need it.

    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?", place)
    if not match:
        raise ValueError(f"probes: expected hf://org/repo[/folder][@revision], not {place!r}")
    repo, folder, revision = match.groups()
    try:
        snapshot = snapshot_download(repo, revision=revision, allow_patterns=["*/probe.json", "*/probe.safetensors"])
    except Exception as error:  # The Hub client raises its own, its HTTP library's and the system's errors.
        raise ValueError(f"probes: cannot download {place}: {error}") from None
    return Path(snapshot, folder or "")


def _read_vectors(path: Path) -> dict[int, np.ndarray]:
    arrays = read_arrays(path)
    if not arrays or not all(key.isdecimal() and np.isfinite(array).all() for key, array in arrays.items()):
        raise ValueError(f"{path} must hold finite tensors, each keyed by its layer's index")
    return {int(key): array.astype(np.float32) for key, array in arrays.items()}


def require_digest(policy: Policy, expected: str | None) -> None:
    if expected is not None and policy.digest != expected:
        raise ValueError(f"{policy.path} has the digest {policy.digest}, but --expect-policy pins {expected}")
