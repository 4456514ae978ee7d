"""Reading and writing files safely."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import safetensors


def write_files(files: Mapping[Path, bytes]) -> None:
    """Writes every file in full beside its target, and then replaces the targets in order."""
    staged = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            staged[path].write_bytes(content)
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def json_bytes(value: object) -> bytes:
    return (json.dumps(msgspec.to_builtins(value, str_keys=True), indent=2, sort_keys=True) + "\n").encode()


def read_json[Shape](path: Path, shape: type[Shape]) -> Shape:
    """Raises ValueError unless the file holds JSON of this shape."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads a safetensors file without importing torch, which `check` has no time for."""
    return read_annotated_arrays(path)[0]


def read_annotated_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the texts in the file's header."""
    path.open("rb").close()  # The library's own error does not say why a file cannot be read.
    try:
        with safetensors.safe_open(path, "np") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a safetensors file of float32 tensors: {error}") from None


def digest(*parts: bytes | str, length: int = 12) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()[:length]
