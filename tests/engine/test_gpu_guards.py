"""Properties that only matter on a GPU, checked as far as a CPU can."""

import traceback
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.kernels import Decoder
from tests.support.engines import CHATS, ON_GPU, TOLERANCE, engine, generate, runner_of
from tests.support.tiny import MONITORS, STEER, Tiny
from vllm_probes import AdditiveTransform
from vllm_probes.engine.worker.hooks import Steering, install_taps


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("hooked"), "gemma3")  # Read through hooks, which have buffers.


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny.path, tiny.policy(steer=STEER, monitors=MONITORS), "triton") as llm:
        yield llm


@torch.no_grad()
def test_hooks_trace_into_one_graph_that_follows_their_buffers():
    model, hidden, graphs = Decoder(4), torch.randn(6, 4), []
    hidden[4:] = torch.nan  # Padding rows.
    plain = model(hidden)
    first, last = install_taps(model, 4, [0, 4], torch.empty(8, 4))
    steering = Steering([AdditiveTransform({1: torch.ones(4)})], 8, torch.device("cpu"))
    steering.hook_layers(model, 4)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(hidden)[:4], plain[:4])
    steering.strengths[2] = 1
    steered = compiled(hidden)
    assert (steered[:4] != plain[:4]).any(1).tolist() == [False, False, True, False] and len(graphs) == 1
    assert torch.equal(first[:4], hidden[:4]) and torch.equal(last[:4], steered[:4])


def test_buffers_never_move_and_padding_is_never_read(tiny, llm):
    runner = runner_of(llm)

    def addresses():
        return [
            tensor.data_ptr() for tensor in (*runner.taps.buffers, runner.steering.strengths, runner.score_table.scores)
        ]

    before, prompt = addresses(), tiny.encode("$steer Hi")
    assert runner.taps.buffers
    for buffer in runner.taps.buffers:
        buffer.data.fill_(torch.nan)
    scores = generate(llm, [prompt], 3)[0].probes.scores
    assert {name: scores[name] for name in tiny.scores(prompt)} == pytest.approx(tiny.scores(prompt), abs=TOLERANCE)
    assert addresses() == before
    assert len(runner.score_table.scores) == runner.kv_cache_config.num_blocks * 16


def test_a_step_never_waits_for_the_device(tiny, llm):
    waits, seen = (
        {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "tensor"},
        set(),
    )

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            caller = traceback.extract_stack(limit=2)[0].filename
            if any(part in caller for part in ("vllm_probes/engine/", "vllm_probes/core/", "vllm_probes_kernels/")):
                name = getattr(function, "__name__", "")
                seen.add(name)
                assert name not in waits, f"{name} in {caller}"
                if name in ("__getitem__", "__setitem__"):
                    for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                        assert isinstance(index, int | slice | None) or index.dtype == torch.int64, caller
            return function(*args, **kwargs or {})

    with Watch():
        generate(llm, [tiny.encode(chat) for chat in CHATS], 3)
    assert {"copy_", "index_select"} <= seen


@pytest.mark.skipif(ON_GPU, reason="it replaces events, which only a CPU can do without")
def test_scores_are_copied_after_their_kernels_and_before_vllms_event(tiny, llm):
    from vllm_probes.engine.worker import output as module

    runner, order = runner_of(llm), []

    def noting(name, function=lambda *args: None):
        return lambda *args, **kwargs: (order.append(name), function(*args, **kwargs))[1]

    class Event:
        def __init__(self, **kwargs):
            self.record, self.synchronize, self.query = noting("record"), noting("synchronize"), lambda: True

    with (
        patch.object(runner.score_table, "write", noting("project", runner.score_table.write)),
        patch.object(runner.score_table, "pool", noting("pool", runner.score_table.pool)),
        patch.object(runner.output_copy_stream, "wait_stream", noting("wait")),
        patch.object(module, "async_copy_to_np", noting("copy", module.async_copy_to_np)),
        patch.object(torch, "Event", Event),
    ):
        generate(llm, [tiny.encode("$canned")], 1)
    firsts = [order.index(name) for name in ("project", "pool", "wait", "copy", "record", "synchronize")]
    assert firsts == sorted(firsts)
    assert "copy" not in order[order.index("record") :][: order[order.index("record") :].index("project")]


@pytest.mark.parametrize("has_uva", [True, False])
def test_scores_arrive_from_more_regions_than_the_first_buffers_hold_and_without_mapped_memory(tiny, llm, has_uva):
    from vllm_probes.engine.worker.mailboxes import Mailboxes

    table, prompts = runner_of(llm).score_table, [tiny.encode(chat) for chat in CHATS]
    mailboxes = Mailboxes(llm.llm_engine.vllm_config.max_concurrent_batches, 1, table.scores.shape[1])
    with patch.object(table, "mailboxes", mailboxes if has_uva else None):
        for _ in range(2):
            for prompt, output in zip(prompts, generate(llm, prompts, 1), strict=True):
                expected = tiny.scores(prompt)
                assert {name: output.probes.scores[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
    assert any(box.capacity > 1 for box in mailboxes.ring) == has_uva


def test_a_mailbox_is_not_reused_while_its_step_is_in_flight(llm):
    steps, mailboxes = llm.llm_engine.vllm_config.max_concurrent_batches, runner_of(llm).score_table.mailboxes
    taken = [mailboxes.take(1) for _ in range(3 * steps)]
    assert all(box not in taken[max(index - steps, 0) : index] for index, box in enumerate(taken))


def test_block_copies_take_their_scores_along(llm):
    table = runner_of(llm).score_table
    with torch.inference_mode():
        table.scores[-32:-16] = 7
        table.copy_blocks([(len(table.scores) // 16 - 2, len(table.scores) // 16 - 1)])
    assert (table.scores[-16:] == 7).all()


def test_the_table_comes_out_of_the_kv_budget(llm):
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
    kv_bytes, table_bytes = 2 * 2 * 64 * 4, 4 * runner_of(llm).score_table.scores.shape[1]
    budget = patch.object(
        type(worker).__base__, "determine_available_memory", lambda self: 1000 * (kv_bytes + table_bytes)
    )
    with budget, patch.object(worker.cache_config, "kv_cache_memory_bytes", None):
        assert worker.determine_available_memory() == 1000 * kv_bytes
