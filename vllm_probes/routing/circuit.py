"""Evaluates many conditions for many prompts at once, in a few NumPy calls whatever their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .predicates import Joined, Not, Predicate, Test


@dataclass
class Layer:
    """Gates whose inputs are all known. A gate is true when at least `needed` of its inputs are."""

    inputs: list[int]  # All its gates' wires, one gate after another.
    inverted: list[bool]
    firsts: list[int]
    needed: list[int]


@dataclass
class Circuit:
    """Wires are numbered: first the tests, each `sign * score >= bound`, and then each layer's gates."""

    probes: list[int]
    signs: list[float]
    bounds: list[float]
    layers: list[Layer]
    outputs: list[int]
    inverted: list[bool]

    @classmethod
    def of(cls, conditions: Sequence[Predicate], probes: Mapping[str, int]) -> "Circuit":
        by_depth: list[dict[Predicate, None]] = [{}]

        def place(node: Predicate) -> int:
            if isinstance(node, Not):
                return place(node.operand)
            depth = 1 + max(map(place, node.operands)) if isinstance(node, Joined) else 0
            by_depth.extend({} for _ in range(depth + 1 - len(by_depth)))
            by_depth[depth][node] = None
            return depth

        def wire(node: Predicate) -> tuple[int, bool]:
            if isinstance(node, Not):
                number, is_inverted = wire(node.operand)
                return number, not is_inverted
            return numbers[node], False

        for condition in conditions:
            place(condition)
        numbers = {node: number for number, node in enumerate(node for nodes in by_depth for node in nodes)}
        layers = [Layer([], [], [], []) for _ in by_depth[1:]]
        for layer, gates in zip(layers, by_depth[1:], strict=True):
            for gate in gates:
                assert isinstance(gate, Joined)
                layer.firsts.append(len(layer.inputs))
                layer.needed.append(len(gate.operands) if gate.word == "and" else 1)
                for number, is_inverted in map(wire, gate.operands):
                    layer.inputs.append(number)
                    layer.inverted.append(is_inverted)
        tests, wires = [node for node in by_depth[0] if isinstance(node, Test)], list(map(wire, conditions))
        return cls(
            [probes[test.name] for test in tests],
            [test.bound[0] for test in tests],
            [test.bound[1] for test in tests],
            layers,
            [number for number, _ in wires],
            [is_inverted for _, is_inverted in wires],
        )

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """From [prompts, probes], where NaN fails every test, to booleans [prompts, conditions]."""
        (probes, signs, bounds), *layers, (outputs, inverted) = self._arrays
        wires = scores.take(probes, 1) * signs >= bounds
        for inputs, are_inverted, firsts, needed in layers:
            counts = np.add.reduceat(wires.take(inputs, 1) ^ are_inverted, firsts, 1, np.int32)
            wires = np.concatenate([wires, counts >= needed], 1)
        return wires.take(outputs, 1) ^ inverted

    @cached_property
    def _arrays(self) -> list[tuple[np.ndarray, ...]]:
        return [
            (np.array(self.probes, int), np.array(self.signs), np.array(self.bounds)),
            *(tuple(map(np.array, vars(layer).values())) for layer in self.layers),
            (np.array(self.outputs, int), np.array(self.inverted, bool)),
        ]
