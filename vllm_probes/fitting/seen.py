"""Remembers which rows each probe was fitted or calibrated on, so that measuring on them again shows."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..core.files import read_json, write_files
from .examples import Example

ROWS_FILE = "rows.json"  # In a probe's folder. Serving does not need it.
MAX_REMEMBERED_ROWS = 20_000
_Digests = dict[str, list[str]]  # By role.


def remember_rows(folder: Path, names: list[str], **by_role: Sequence[Example]) -> None:
    """Keeps digests, not texts. Past the limit, a sample."""
    digests = {role: sorted({row.digest for row in rows})[:MAX_REMEMBERED_ROWS] for role, rows in by_role.items()}
    kept = {
        path: read_json(path, _Digests) if path.exists() else {}
        for path in (folder / name / ROWS_FILE for name in names)
    }
    write_files({path: json.dumps(earlier | digests).encode() for path, earlier in kept.items()})


def seen_rows(examples: list[Example], folder: Path, *roles: str) -> list[Example]:
    """The examples that any probe in the folder used in one of these roles."""
    seen: set[str] = set()
    for path in folder.glob(f"*/{ROWS_FILE}"):
        record = read_json(path, _Digests)
        seen.update(*(record.get(role, ()) for role in roles))
    return [example for example in examples if example.digest in seen]
