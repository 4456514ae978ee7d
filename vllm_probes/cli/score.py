"""`vllm-probes score`: each row's route and scores."""

import json
from argparse import Namespace
from itertools import chain, islice

from ..evaluation.decisions import decide_all
from ..evaluation.explanation import explain
from ..fitting.examples import iter_examples
from ..fitting.labelled import for_probes
from .loading import open_reader, policy_of, verified_set

CHUNK_ROWS = 8192


def run(args: Namespace) -> None:
    policy, examples = policy_of(args), chain.from_iterable(map(iter_examples, args.data))
    chunk = list(islice(examples, CHUNK_ROWS))
    with open_reader(args) as reader:
        probe_set = verified_set(reader, policy, args)
        while chunk:
            rows = [example.render(reader) for example in for_probes(chunk, policy.probe_sets[probe_set])]
            decisions = decide_all(reader, policy, probe_set, rows)
            explanations = explain(reader, policy, probe_set, rows, decisions) if args.explain else None
            for index, decision in enumerate(decisions):
                line = {key: value for key, value in decision.report().items() if key not in ("policy", "action")}
                print(json.dumps(line | ({"explain": explanations[index]} if explanations else {})))
            chunk = list(islice(examples, CHUNK_ROWS))
