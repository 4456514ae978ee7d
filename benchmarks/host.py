"""Times our own code inside a real engine, where a slow model on a CPU would hide it.

python -m benchmarks.host
"""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm_probes import RoutedLLM  # noqa: F401 (it chooses the platform, which must precede vLLM's import)

# isort: split
from vllm import SamplingParams
from vllm_probes_kernels import project

from benchmarks.classifier import Encoder
from benchmarks.common import MODEL, interleaved, print_machine, ratios, seconds, spread
from benchmarks.policies import write_policy
from tests.support.engines import engine, runner_of, scheduler_of
from tests.support.sentences import SENTENCES
from tests.support.tiny import Tiny

REQUESTS, STEPS, PROBES = 256, 30, 16


class Clock:
    """Adds up the time in each method of our mixins, and in the vLLM method that it extends."""

    def __init__(self, stack: ExitStack, llm: Any) -> None:
        self.spent: Counter[str] = Counter()
        scheduler, runner, processor = scheduler_of(llm), runner_of(llm), llm.llm_engine.output_processor
        extended = [
            ("scheduler", scheduler, ["add_request", "_update_after_schedule", "update_from_output"]),
            ("runner", runner, ["add_requests", "sample_tokens"]),
            ("front end", processor, ["add_request", "process_outputs"]),
        ]
        for part, instance, names in extended:
            for name in names:
                ours, stock = [kind for kind in type(instance).__mro__ if name in vars(kind)][:2]
                stack.enter_context(patch.object(ours, name, self._timed(vars(ours)[name], part, 1)))
                stack.enter_context(patch.object(stock, name, self._timed(vars(stock)[name], part, -1)))
        # These run inside vLLM's methods, so the subtraction above would miss them.
        stack.enter_context(
            patch.object(type(scheduler), "_judge", self._timed(type(scheduler)._judge, "scheduler", 1))
        )
        for name in ("schedule", "update_from_output"):
            stack.enter_context(
                patch.object(scheduler, name, self._timed(getattr(scheduler, name), "whole scheduler", 1))
            )

    def _timed(self, function: Any, part: str, sign: int) -> Any:
        spent, now = self.spent, time.perf_counter

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = function(*args, **kwargs)
            elapsed = now() - start
            spent[part] += sign * elapsed
            return result

        return timed

    def take(self) -> dict[str, float]:
        spent = {part: 1e6 * value for part, value in self.spent.items()}
        self.spent.clear()
        return spent


class NoLaunch:
    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **kwargs: None


def decode_step(folder: Path) -> None:
    tiny = Tiny(folder)
    with (
        engine(
            tiny.path,
            write_policy(folder / "timed", tiny.path, PROBES),
            max_num_seqs=REQUESTS,
            max_num_batched_tokens=2048,
            kv_cache_memory_bytes=1 << 27,
        ) as llm,
        ExitStack() as stack,
    ):
        for index in range(REQUESTS):
            llm.llm_engine.add_request(
                str(index),
                {"prompt_token_ids": [9, 10 + index]},
                SamplingParams(max_tokens=STEPS + 9, temperature=0, ignore_eos=True),
            )
        for _ in range(5):
            llm.llm_engine.step()
        stack.enter_context(
            patch.object(project, "project_kernel", NoLaunch())
        )  # Our launcher runs; Triton's does not.
        clock = Clock(stack, llm)
        steps = [(llm.llm_engine.step(), clock.take())[1] for _ in range(STEPS)]
    ours = [step["scheduler"] + step["runner"] for step in steps]
    stock = [step["whole scheduler"] - step["scheduler"] for step in steps]
    print(
        f"decode step of {REQUESTS}, microseconds: "
        f"our scheduler and runner {spread(ours, 1)}; vLLM's scheduler alone {spread(stock, 0)}"
    )
    print(
        f"  ratio {spread(ratios(ours, stock), 3)}; our front end {spread([step['front end'] for step in steps], 1)}",
        flush=True,
    )


def added_time(folder: Path) -> None:
    """All of it: stamping, both kernels' work in PyTorch, and deciding."""
    encoder = Encoder()
    with (
        engine(
            MODEL,
            write_policy(folder, MODEL, PROBES),
            "torch",
            max_model_len=2048,
            max_num_batched_tokens=2048,
            kv_cache_memory_bytes=1 << 28,
        ) as llm,
        ExitStack() as stack,
    ):
        clock = Clock(stack, llm)

        def ours(text: str, number: int) -> float:
            llm.chat(
                [{"role": "user", "content": f"{number} {text}"}],
                SamplingParams(max_tokens=1, temperature=0),
                use_tqdm=False,
            )
            return sum(value for part, value in clock.take().items() if part != "whole scheduler")

        for text in (SENTENCES[0], " ".join(SENTENCES[:16]), " ".join(SENTENCES[:70])):
            times = interleaved(
                {
                    "ours": partial(ours, text),
                    "encoder": lambda _, text=text: 1e6 * seconds(lambda: encoder.embed([text])),
                },
                11,
            )
            print(
                f"added to a request of {len(llm.get_tokenizer().encode(text))} tokens, "
                f"microseconds: {spread(times['ours'], 0)};",
                end=" ",
            )
            print(
                f"a classifier {spread(times['encoder'], 0)}; "
                f"times less {spread(ratios(times['encoder'], times['ours']), 1)}",
                flush=True,
            )


def main() -> None:
    print_machine("vllm")
    with tempfile.TemporaryDirectory() as folder:
        decode_step(Path(folder))
        added_time(Path(folder, "real"))
    # Llama 3 8B: keys and values of 32 layers, 8 heads of 128, 2 bytes each. A default probe takes two columns.
    print(f"64 probes' table over an 8B model's KV cache: {64 * 2 * 4 / (2 * 32 * 8 * 128 * 2):.2%}")


if __name__ == "__main__":
    main()
