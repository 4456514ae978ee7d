"""A probe's two files, `probe.json` and `probe.safetensors`.

No rename replaces two files at once. So the weights go first, and carry the record that was written with them.
A `probe.json` that names other weights is left from an interrupted save, and that copy is read instead.
"""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from .files import digest, json_bytes, read_annotated_arrays, read_json, write_files
from .spec import POLARITY, ProbeSpec, require_choice

RECORD, WEIGHTS = "probe.json", "probe.safetensors"


class Record(msgspec.Struct, omit_defaults=True):
    format_version: int
    polarity: str
    model_type: str
    location: str
    pooling: str
    layer_ids: list[int]
    weight_layer_ids: list[int]
    bias: float
    meta: dict[str, object] | None = None
    weights_digest: str | None = None
    span: str | None = None
    window: int | None = None
    resting: float | None = None
    length_penalty: float | None = None
    header: bool | None = None
    short_message: int | None = None


# The format that added each field. Format 3 also added the tensors `focus.N`.
_SINCE = {"span": 2, "window": 2, "resting": 2, "length_penalty": 3, "header": 4, "short_message": 4}


def _later_fields(source: ProbeSpec | Record) -> dict[str, object]:
    return {name: getattr(source, name) for name, since in _SINCE.items() if since <= source.format_version}


def probe_files(probe: ProbeSpec, directory: Path) -> dict[Path, bytes]:
    """In the order in which they must be replaced."""
    arrays = {
        f"{kind}.{layer}": np.ascontiguousarray(np.asarray(vector))
        for kind, vectors in (("weights", probe.weights), ("focus", probe.focus))
        for layer, vector in vectors.items()
    }
    shape = probe.model_type, probe.location, probe.pooling, probe.layer_ids, sorted(probe.weights)
    record = Record(probe.format_version, POLARITY, *shape, probe.bias, probe.meta, _weights_digest(arrays))
    record = msgspec.structs.replace(record, **_later_fields(probe))
    header = {"record": msgspec.json.encode(record).decode()}
    return {directory / WEIGHTS: safetensors.numpy.save(arrays, header), directory / RECORD: json_bytes(record)}


def load_probe(directory: Path) -> ProbeSpec:
    path = directory / RECORD
    record = read_json(path, Record)
    arrays, header = read_annotated_arrays(directory / WEIGHTS)
    try:
        actual = _weights_digest(arrays)
        if record.weights_digest != actual and "record" in header:
            record = msgspec.json.decode(header["record"], type=Record)
        if record.weights_digest not in (None, actual):
            raise ValueError(f"it was saved with other weights than those in {WEIGHTS}")
        return _probe(record, arrays)
    except KeyError as error:
        raise ValueError(f"{path}: {error} is missing") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _probe(record: Record, arrays: dict[str, np.ndarray]) -> ProbeSpec:
    require_choice("format_version", record.format_version, (1, 2, 3, 4))
    require_choice("polarity", record.polarity, (POLARITY,))
    fields = _later_fields(record)
    if missing := [name for name, value in fields.items() if value is None]:
        raise KeyError(missing[0])
    probe = ProbeSpec(
        record.model_type,
        record.location,
        record.pooling,
        record.layer_ids,
        {layer: arrays[f"weights.{layer}"] for layer in record.weight_layer_ids},
        record.bias,
        record.meta or {},
        focus={layer: arrays[f"focus.{layer}"] for layer in record.layer_ids if record.pooling == "focus"},
        **fields,  # type: ignore[arg-type]
    )
    _ = probe.provenance  # Validates `meta` here, where an error can name the file.
    return probe


def _weights_digest(arrays: Mapping[str, np.ndarray]) -> str:
    return digest(*(part for name in sorted(arrays) for part in (name, arrays[name].tobytes())))


def probe_folders(directory: Path) -> list[Path]:
    # Kubernetes keeps a volume's versions in folders that start with a dot.
    return [path.parent for path in sorted(directory.glob(f"*/{RECORD}")) if not path.parent.name.startswith(".")]


def load_probes(directory: Path) -> dict[str, ProbeSpec]:
    """Every probe in a folder, by the name of its own folder."""
    if not directory.is_dir():
        raise ValueError(f"the probes folder {directory} does not exist")
    if not (folders := probe_folders(directory)):
        raise ValueError(f"{directory} holds no probes; `vllm-probes fit --out {directory}` makes them")
    return {folder.name: load_probe(folder) for folder in folders}


def save_probes(probes: Mapping[str, ProbeSpec], directory: Path) -> None:
    files = [probe_files(probe, directory / name) for name, probe in probes.items()]
    write_files({path: content for own in files for path, content in own.items()})
