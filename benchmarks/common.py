"""Interleaved timing. It needs nothing but torch, so that the kernel benchmark can use it."""

import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median, quantiles

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
os.environ["VLLM_NO_USAGE_STATS"] = "1"


def machine(*packages: str) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}"
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def print_machine(*packages: str) -> None:
    print(machine(*packages), flush=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(
    sides: dict[str, Callable[[int], object]], rounds: int, warm_up: bool = True
) -> dict[str, list[object]]:
    """Each side's result in each round, given the round's number. The order rotates, to cancel drift."""
    names, results = list(sides), {name: [] for name in sides}  # type: ignore[var-annotated]
    for number in range(-warm_up, rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(sides[name](number))
    return {name: own[warm_up:] for name, own in results.items()}


def ratios(tops: Sequence[float], bottoms: Sequence[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the quartiles."""
    low, _, high = quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
    return f"{median(values):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
