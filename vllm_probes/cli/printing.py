"""Notes and tables for the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from tabulate import tabulate

from ..core.rates import ErrorRates, RealTraffic, shown
from ..core.spec import ProbeSpec

ERROR_HEADERS = ("missed", "false alarms", "balanced error")
TRAFFIC_HEADERS = ("fires on ordinary prompts", "error in conversations", "error in wrappers", "fires on your traffic")


def say(text: str) -> None:
    print(text, file=sys.stderr)


def table(rows: Iterable[Sequence[object]], *headers: str) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def quoted(text: str) -> str:
    return repr(text[:100])  # Escapes whatever could drive a terminal.


def real_traffic_table(figures: Mapping[str, RealTraffic]) -> str:
    """Leaves out a figure that no probe has."""
    used = [index for index in range(len(TRAFFIC_HEADERS)) if any(own.rates[index] for own in figures.values())]
    rows = [[name, *(shown(own.rates[index]) for index in used)] for name, own in figures.items()]
    return table(rows, "probe", *(TRAFFIC_HEADERS[index] for index in used)) if used else ""


def print_held_out(probes: Mapping[str, ProbeSpec]) -> None:
    errors = {name: msgspec.convert(probe.meta["held_out"], ErrorRates) for name, probe in probes.items()}
    figures = {name: msgspec.convert(probe.meta["real_traffic"], RealTraffic) for name, probe in probes.items()}
    say("Out of fold, with 95% intervals:")
    say(table([[name, *map(shown, own.rates)] for name, own in errors.items()], "probe", *ERROR_HEADERS))
    say(f"\n{real_traffic_table(figures)}\n")
