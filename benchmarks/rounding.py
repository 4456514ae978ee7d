"""What rounding the probes' weights to bfloat16 adds to the error of a model that runs in bfloat16.

python -m benchmarks.rounding PROBES DATA

The projection rounds them when it has many columns. PROBES is a folder fitted on the test model, and DATA any prompts.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import MODEL, print_machine
from vllm_probes import Probe, ProbeSet
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.fitting.examples import read_examples


def rounded(probe: Probe) -> Probe:
    weights, focus = (
        {layer: vector.bfloat16().float() for layer, vector in own.items()} for own in (probe.weights, probe.focus)
    )
    return replace(probe, weights=weights, focus=focus)


def main(folder: str, data: str) -> None:
    print_machine("transformers")
    probes, tokenizer = ProbeSet.load(folder).probes, AutoTokenizer.from_pretrained(MODEL)
    exact, coarse = (
        TransformersReader(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), tokenizer)
        for dtype in (torch.float32, torch.bfloat16)
    )
    rows = [exact.renderer.render(row.messages) for row in read_examples(Path(data))]
    truth = biased_scores(exact, probes, rows)
    both = {**probes, **{f"{name}_rounded": rounded(probe) for name, probe in probes.items()}}
    sides = np.split(biased_scores(coarse, both, rows), 2, 1)
    print(f"{len(rows)} prompts and {len(probes)} probes, whose scores have a deviation of {truth.std(0).mean():.2f}")
    for name, scores in zip(("whole weights", "rounded weights"), sides, strict=True):
        gaps, flips = scores - truth, ((scores >= 0) != (truth >= 0)).sum()
        print(f"{name}: RMS gap {np.sqrt((gaps**2).mean()):.4f}, largest {abs(gaps).max():.4f}, {flips} flips")


if __name__ == "__main__":
    main(*sys.argv[1:])
