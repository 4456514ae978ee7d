"""One policy file together with the probes and vectors that it names."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..core.files import digest
from ..core.spec import ProbeSpec
from .policy_file import read_policy_file
from .schema import Mode, MonitorEntry, PolicyFile, suggestion
from .sources import Probes, Sources, Vectors, probes_folder

BASE = "base"


@dataclass(eq=False)
class Policy:
    path: Path
    file: PolicyFile
    probe_sets: dict[str, Probes]  # BASE first, then each LoRA adapter that has its own.
    vectors: list[Vectors]  # One per `steer` entry.
    folders: dict[str, Path]  # By probe set.
    written: PolicyFile | None = None  # A tenant's file before it inherited from the root's, if that changed it.

    def __post_init__(self) -> None:
        try:
            self._check_names()
            self._check_vectors()
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        path = Path(path).absolute()  # Not resolved: a mounted file is a link that gets swapped.
        return cls.of(path, read_policy_file(path), Sources())

    @classmethod
    def of(cls, path: Path, file: PolicyFile, sources: Sources) -> "Policy":
        try:
            folders = folders_of(path, file)
            probe_sets = {name: sources.probes(folder) for name, folder in folders.items()}
            vectors = [sources.vectors(path.parent / entry.vectors) for entry in file.steer]
        except (ValueError, OSError) as error:
            raise ValueError(f"{path}: {error}") from None
        return cls(path, file, probe_sets, vectors, folders)

    def _check_names(self) -> None:
        for owner, probes in self.probe_sets.items():
            where = "" if owner == BASE else f" for adapter '{owner}'"
            for section, entries in self.file.sections.items():
                for index, entry in enumerate(entries):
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
        known = dict.fromkeys(name for probes in self.probe_sets.values() for name in probes)
        if unknown := [name for name in self.file.offset if name not in known]:
            raise ValueError(f"offset: unknown probe '{unknown[0]}'{suggestion(unknown[0], list(known))}")

    def _check_vectors(self) -> None:
        width = next(iter(self.probes.values())).width
        for entry, vectors in zip(self.file.steer, self.vectors, strict=True):
            if any(vector.shape[-1:] != (width,) for vector in vectors.values()):
                raise ValueError(f"{entry.vectors} must hold vectors of the probes' width, {width}")
            if entry.transform == "additive" and any(vector.size != width for vector in vectors.values()):
                raise ValueError(f"{entry.vectors} must hold one vector a layer for an additive transform")

    def in_mode(self, mode: Mode) -> "Policy":
        return replace(self, file=self.file.edited(mode=mode))

    @property
    def own_file(self) -> PolicyFile:
        return self.written or self.file

    @property
    def probes(self) -> Probes:
        return self.probe_sets[BASE]

    @property
    def all_probes(self) -> list[ProbeSpec]:
        return [probe for probes in self.probe_sets.values() for probe in probes.values()]

    @property
    def vector_files(self) -> list[Path]:
        return [self.path.parent / entry.vectors for entry in self.file.steer]

    def probe_set(self, lora: str | None) -> str:
        """The key in `probe_sets` that serves this LoRA adapter."""
        if lora is not None and lora not in self.file.adapters:
            raise ValueError(f"the policy's `adapters` has no entry for the LoRA adapter '{lora}'")
        return lora if lora is not None and lora in self.probe_sets else BASE

    @cached_property
    def steering_digests(self) -> list[str]:
        """By `steer` entry: all of it that the workers load."""
        return [
            digest(
                entry.transform,
                str(entry.preserve_norm),
                str(sorted(vectors)),
                *(vectors[layer].tobytes() for layer in sorted(vectors)),
            )
            for entry, vectors in zip(self.file.steer, self.vectors, strict=True)
        ]

    @cached_property
    def digest(self) -> str:
        """Covers what the policy does, not its layout or where its files lie, so replicas agree on it."""
        meaning = self.file.model_dump(
            exclude={"probes": True, "tenants": True, "steer": {"__all__": {"vectors"}}}, exclude_defaults=True
        )
        meaning["adapters"] = {name: place == BASE for name, place in self.file.adapters.items()}
        biases = [probe.bias for probe in self.all_probes]
        directions = [
            f"{owner}/{name}/{probe.direction_digest()}"
            for owner, probes in self.probe_sets.items()
            for name, probe in probes.items()
        ]
        return digest(json.dumps([meaning, biases], sort_keys=True), digest(*directions, *self.steering_digests))


def folders_of(path: Path, file: PolicyFile) -> dict[str, Path]:
    if BASE in file.adapters:
        raise ValueError(f"adapters: the name '{BASE}' is reserved")
    places = {BASE: file.probes} | {name: place for name, place in file.adapters.items() if place != BASE}
    return {name: probes_folder(place, path.parent) for name, place in places.items()}
