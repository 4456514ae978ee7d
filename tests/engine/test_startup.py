"""What must stop start-up, and proof that each check can fail."""

import shutil
from unittest.mock import patch

import pytest
import torch
import transformers
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.output_processor import RequestState

from tests.support.engines import ON_GPU, SMALL, engine, generate, runner_of
from tests.support.templates import STYLES
from tests.support.tiny import STEER, Tiny
from vllm_probes.cli.launch import Server
from vllm_probes.engine.frontend.answer import Answer
from vllm_probes.engine.frontend.canaries import all_trials, bare_text_trials
from vllm_probes.engine.settings import SCHEDULER, WORKER, check_installation, engine_arguments
from vllm_probes.engine.support import check_supported
from vllm_probes.routing.policy import Policy


def fails_to_start(match, model, policy, **arguments):
    with pytest.raises(ValueError, match=match), engine(model, policy, **arguments):
        pass


@pytest.fixture
def own(tmp_path):
    return Tiny(tmp_path)


def test_changed_weights(own):
    with torch.no_grad():
        own.model.model.layers[1].mlp.down_proj.weight.mul_(3)
    own.model.save_pretrained(own.path)
    fails_to_start("differs in weights", own.path, own.policy())
    fails_to_start("canary failed: probe", own.path, own.policy(allow_model_mismatch=True))
    with engine(own.path, own.policy(allow_model_mismatch=True, canary_tolerance=1000)) as llm:
        assert generate(llm, [own.encode("$canned")])[0].probes.route == "canned"


def test_another_template(own):
    template = STYLES["chatml"][1].replace("{% for", "Be brief, and mind your manners.{% for", 1)
    fails_to_start("differs in chat template", own.path, own.policy(), chat_template=template)
    fails_to_start("canary failed: probe", own.path, own.policy(allow_model_mismatch=True), chat_template=template)


def test_a_wrong_layer(own):
    probe = own.probes["untrusted_window"]
    probe.layer_ids, probe.weights = [1], {1: probe.weights[3]}
    probe.save(own.folder / "probes" / "untrusted_window")
    fails_to_start("canary failed: probe 'untrusted_window'", own.path, own.policy())


def test_a_nan(own):
    with torch.no_grad():
        own.model.model.layers[0].mlp.down_proj.weight[5, 5] = torch.nan
    own.model.save_pretrained(own.path)
    fails_to_start("not finite", own.path, own.policy(allow_model_mismatch=True))


def run_canaries(llm):
    for trial in all_trials(llm.front_end):
        trial.run(llm.llm_engine)


def test_canaries_catch_a_broken_step_and_a_broken_action(tiny):
    with engine(tiny.path, tiny.policy(), max_num_batched_tokens=200) as llm:
        taps, read = runner_of(llm).taps, runner_of(llm).taps.read
        for is_broken, named in ((lambda rows: rows == 1, "warm"), (lambda rows: rows >= 200, "full-sized")):

            def stale(states, is_broken=is_broken):
                return [tap.roll(1, 1) if is_broken(len(tap)) else tap for tap in read(states)]

            with patch.object(taps, "read", stale), pytest.raises(ValueError, match=f"a {named} prompt and a cold one"):
                run_canaries(llm)
        # As if vLLM had renamed the method.
        with (
            patch.object(Answer, "_new_completion_output", RequestState._new_completion_output),
            pytest.raises(ValueError, match="a route with `respond` gave"),
        ):
            run_canaries(llm)


def test_a_sink_that_probes_would_read_refuses_bare_text_alone(tiny):
    bare, chat = tiny.tokens("So $canned"), tiny.encode("$canned")
    with engine(tiny.path, tiny.policy()) as llm:
        assert generate(llm, [bare])[0].probes.route == "canned"
        table, write = runner_of(llm).score_table, runner_of(llm).score_table.write

        def with_late_sink(hidden, slots, count):
            """At position 2, in every prompt. A chat has its template there."""
            is_sink = runner_of(llm).execute_model_state.input_batch.positions[:count] == 2
            write([tap[:count] * (1 + 100 * is_sink[:, None]) for tap in hidden], slots, count)

        with patch.object(table, "write", with_late_sink):
            for trial in bare_text_trials(llm.front_end):
                trial.run(llm.llm_engine)
        with pytest.raises(VLLMValidationError, match="the canary for bare text failed"):
            generate(llm, [bare])
        assert generate(llm, [chat])[0].probes.route == "canned"


def test_a_decode_graph_that_misses_the_taps(tmp_path):
    tiny = Tiny(tmp_path, "gemma3")  # It has no aux hidden states.
    with engine(tiny.path, tiny.policy(steer=STEER), enforce_eager=True) as llm:  # To patch a hook.
        from vllm_probes.engine.worker.hooks import TapHook

        copy = TapHook._copy
        assert runner_of(llm).taps.buffers
        skips_decode = patch.object(TapHook, "_copy", lambda self, hidden: hidden.numel() > 64 and copy(self, hidden))
        with skips_decode, pytest.raises(ValueError, match="a warm prompt and a cold one"):
            run_canaries(llm)


def test_a_model_that_keeps_no_whole_prompt(tmp_path):
    tiny = Tiny(tmp_path, "mistral", sliding_window=32)
    fails_to_start("at most that window", tiny.path, tiny.policy())


@pytest.mark.skipif(ON_GPU, reason="a limit of the CPU's stand-ins")
def test_speculation_that_a_cpu_cannot_run(tmp_path):
    tiny, ngram = Tiny(tmp_path, "lfm2"), {"method": "ngram", "num_speculative_tokens": 2}
    fails_to_start("cannot use speculation", tiny.path, tiny.policy(), speculative_config=ngram)


def test_recurrent_layers(tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    transformers.Mamba2Config(
        architectures=["Mamba2ForCausalLM"], hidden_size=64, num_heads=2, num_hidden_layers=4, n_groups=1
    ).save_pretrained(tmp_path)
    fails_to_start("Mamba", str(tmp_path), tiny.policy())


@pytest.mark.parametrize(
    ("named", "arguments", "content"),
    [
        (
            "would export steered KV",
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            {"steer": STEER},
        ),
        ("steering with pipeline", {"pipeline_parallel_size": 2}, {"steer": STEER}),
        ("context parallelism", {}, {}),
    ],
)
def test_unsupported_settings_are_named(tiny, named, arguments, content):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    if "kv_transfer_config" in arguments:
        arguments = {"kv_transfer_config": KVTransferConfig(**arguments["kv_transfer_config"])}
    config = EngineArgs(tiny.path, **SMALL, **arguments).create_engine_config()
    config.parallel_config.decode_context_parallel_size += not arguments
    with pytest.raises(ValueError, match=named):
        check_supported(config, [Policy.load(tiny.policy(**content))])


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        ("worker_cls", WORKER),
        ("scheduler_cls", SCHEDULER),
        ("additional_config", "additional-config"),
        (None, "VLLM_PLUGINS"),
    ],
)
def test_a_half_installed_plugin_is_named(tiny, dropped, named):
    from vllm.engine.arg_utils import EngineArgs

    arguments = engine_arguments({"policy": "policy.yaml"}, SMALL)
    arguments.pop(dropped, None)
    with pytest.raises(ValueError, match=f"half installed.*{named}"):
        check_installation(EngineArgs(tiny.path, **arguments).create_engine_config())


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--grpc"], "gRPC"), (["--expect-policy", "abc"], "pins abc"), (["--worker-cls", "x.Y"], "own worker_cls")],
)
def test_the_launcher_refuses_before_any_model_loads(tiny, flags, named):
    with pytest.raises(ValueError, match=named), Server.routed("no/such-model", tiny.policy(), flags):
        pass


@pytest.mark.matrix
@pytest.mark.parametrize("api_servers", ["1", "2"])
def test_a_failed_canary_stops_the_server(own, api_servers):
    from tests.support.servers import Served

    own.probes["prompt_mean"].weights[0] += 50
    own.probes["prompt_mean"].save(own.folder / "probes" / "prompt_mean")
    with (
        pytest.raises(ValueError, match="did not start.*canary failed"),
        Served.tiny(own, own.policy(), "--api-server-count", api_servers),
    ):
        pass
