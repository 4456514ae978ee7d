"""Reads a policy file, with errors that name the place in it."""

from collections.abc import Hashable
from pathlib import Path

import yaml
from pydantic import ValidationError

from .schema import PolicyFile

MAX_POLICY_BYTES = 4 << 20


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        """YAML lets a repeated key win silently, which would drop a whole list of routes."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark
                    )
                if key.value == "<<":  # Nested merges can expand exponentially.
                    raise yaml.MarkedYAMLError(problem="merge keys are not supported", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> object:
    if path.stat().st_size > MAX_POLICY_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_POLICY_BYTES >> 20} MiB")
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from None


def read_policy_file(path: Path, default_probes: str | None = None) -> PolicyFile:
    """A tenant's file may leave out `probes`, and then takes the default."""
    data = read_yaml(path)
    try:
        return PolicyFile.model_validate(
            {"probes": default_probes} | data if default_probes and isinstance(data, dict) else data
        )
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        if isinstance(data, dict) and len(first["loc"]) > 1 and isinstance(index := first["loc"][1], int):
            entry = data[first["loc"][0]]
            name = entry[index].get("name") if isinstance(entry, list) and isinstance(entry[index], dict) else None
            place += f" (in '{name}')" if isinstance(name, str) else ""
        message = first["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join(filter(None, [str(path), place, message]))) from None
