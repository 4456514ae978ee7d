"""`vllm-probes vector`: steering vectors from labelled examples.

A probe's direction is whitened, to tell classes apart. Steering wants the raw difference of their means.
"""

from argparse import Namespace

import safetensors.torch
import torch

from ..capture.reader import Excerpt
from ..core.files import write_files
from ..fitting.mistakes import label_counts
from ..routing.schema import suggestion
from .loading import listed, load_examples, open_reader
from .printing import say


def run(args: Namespace) -> None:
    examples = load_examples(args.data)
    names = list(label_counts(examples))
    if args.label is None and len(names) != 1:
        raise ValueError(f"choose one label with --label; {listed(args.data)} has {', '.join(names) or 'none'}")
    if (label := args.label or names[0]) not in names:
        raise ValueError(f"--label: no example has '{label}'{suggestion(label, names)}")
    positives = sum(label in example.labels for example in examples)
    if positives == len(examples):
        raise ValueError(f"every example has the label '{label}'; a difference needs some without it")
    if len({example.response is None for example in examples}) > 1:
        raise ValueError("either every example must end with an assistant message, or none")

    with open_reader(args) as reader:
        layers = args.layers or [reader.num_layers // 2]
        if not 0 <= layers[0] <= layers[-1] < reader.num_layers:
            raise ValueError(f"layers {layers} are out of range for a model of {reader.num_layers} layers")
        excerpts = []
        for example in examples:
            row = example.render(reader)
            start, end = (row.spans.length, None) if example.response else row.spans.ranges("last_user")[-1]
            excerpts.append(Excerpt(row.token_ids[:end], start))
        difference = torch.zeros((), dtype=torch.float64)
        for index, hidden in reader.activations(excerpts, layers):
            share = 1 / (positives if label in examples[index].labels else positives - len(examples))
            difference = difference + share * hidden.double().mean(0).cpu()
    if not difference.isfinite().all():
        raise ValueError("the activations hold NaN or infinity. Try --dtype float32")
    write_files(
        {
            args.out: safetensors.torch.save(
                {str(layer): vector.float() for layer, vector in zip(layers, difference, strict=True)}
            )
        }
    )
    say(
        f"Saved '{label}' for layers {', '.join(map(str, layers))} in {args.out}. Strength 1 adds one whole difference."
    )
