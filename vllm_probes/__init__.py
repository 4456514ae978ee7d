"""Route, steer and monitor language models with linear probes.

Names load on first use, so importing this package imports neither vLLM nor Transformers.
"""

from importlib import import_module

_MODULES = {
    "core.calibration": ["calibrate_bias"],
    "core.probe": ["Probe"],
    "core.transforms": ["AdditiveTransform", "NormPreservingTransform", "ProjectionTransform"],
    "routing.decision": ["Decision"],
    "routing.predicates": ["P"],
    "routing.actions": ["generate", "prefix", "respond"],
    "routing.router": ["Route", "Router"],
    "fitting.pairs": ["ContrastivePairs", "LabeledExamples"],
    "fitting.statistics": ["ActivationStats", "StatsSpec"],
    "fitting.methods": ["ProbeFitSpec"],
    "hf.fit": ["evaluate_probe", "fit_probe", "fit_probes"],
    "hf.probe_set": ["ProbeReadings", "ProbeSet", "ProbeSetFit"],
    "hf.decoding": ["Fixed", "Generated", "RoutedDecoding"],
    "hf.adapter": ["ActivationAdapter"],
    "engine.llm": ["RoutedLLM"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES.keys() - {"RoutedLLM"})  # A star import must not start vLLM.


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
