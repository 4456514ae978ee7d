"""Every name inside vLLM that we override or read and that is no public interface, checked at start-up.

An override of a method that vLLM has renamed would never run, and nothing would say so.
"""

import inspect
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from typing import Literal, cast

Process = Literal["frontend", "server", "scheduler", "worker"]

# By process and class. A method has its first parameters after it; a name alone is an attribute.
SEAMS: dict[Process, dict[str, list[str]]] = {
    "frontend": {
        "renderers.base:BaseRenderer": [
            "render_chat(conversations, chat_params, tok_params)",
            "render_chat_async(conversations, chat_params, tok_params)",
            "render_cmpl_async(prompts, tok_params)",
            "_executor",
        ],
        "v1.engine.input_processor:InputProcessor": [
            "process_inputs(request_id, prompt)",
            "assign_request_id(request)",
        ],
        "v1.engine.output_processor:OutputProcessor": [
            "add_request(request, prompt, parent_req, request_index, queue)",
            "process_outputs(engine_core_outputs, engine_core_timestamp, iteration_stats, weight_version, "
            "packed_logprobs, first_output_idx)",
            "abort_requests(request_ids, internal)",
            "propagate_error(e)",
            "_finish_request(req_state)",
            "request_states",
        ],
        "v1.engine.output_processor:RequestState": [
            "make_request_output(new_token_ids, pooling_output, finish_reason)",
            "_new_completion_output(token_ids, finish_reason, stop_reason)",
        ],
        "v1.engine.logprobs:LogprobsProcessor": [
            "update_from_output(output, packed_logprobs, output_idx)",
            "_update_sample_logprobs()",
        ],
    },
    "server": {
        "parser.abstract_parser:Parser": [
            "parse(model_output, request, enable_auto_tools, model_output_token_ids)",
            "parse_delta(delta_text, delta_token_ids, request, prompt_token_ids, finished)",
        ],
        "v1.engine.async_llm:AsyncLLM": ["wake_up(tags)", "collective_rpc(method)", "sleep(level)"],
    },
    "scheduler": {
        "v1.core.sched.scheduler:Scheduler": [
            "add_request(request)",
            "update_from_output(scheduler_output, model_runner_output)",
            "reset_connector_cache()",
            "_update_after_schedule(scheduler_output)",
            "_update_request_with_output(request, new_token_ids, is_stale)",
            "_free_request(request, delay_free_blocks)",
            "_free_request_blocks(request)",
            "_get_local_prefix_cache_hit(request, max_cache_hit_length)",
        ],
        "v1.request:Request": [
            "_block_hasher",
            "drop_stale_output",
            "is_prefill_chunk",
            "next_decode_eligible_step",
            "num_in_flight_tokens",
            "num_output_placeholder_steps",
            "num_output_placeholders",
            "num_stale_output_tokens",
            "prefix_cache_hit_limit",
        ],
    },
    "worker": {
        "v1.worker.gpu_worker:Worker": [
            "_make_model_runner()",
            "determine_available_memory()",
            "init_device()",
        ],
        "v1.worker.gpu.model_runner:GPUModelRunner": [
            "_init_runtime_state(eplb_models_added, load_dummy_weights)",
            "_remove_request(req_id)",
            "add_requests(scheduler_output)",
            "execute_model(scheduler_output)",
            "initialize_kv_cache(kv_cache_config)",
            "prepare_inputs(scheduler_output)",
            "sample_tokens(grammar_output)",
            "execute_model_state",
            "use_aux_hidden_state_outputs",
        ],
        "v1.worker.gpu.buffer_utils:UvaBuffer": ["uva()", "np"],
        "model_executor.models.interfaces:EagleModelMixin": [
            "_maybe_add_hidden_state(aux_hidden_states, layer_idx, hidden_states, residual)",
            "_set_aux_hidden_state_layers(layers)",
        ],
        "model_executor.models.interfaces": ["_get_decoder_holder(model)"],
    },
}


def check_seams(process: Process) -> None:
    if missing := [fault for place, seams in SEAMS[process].items() for fault in _faults(place, seams)]:
        raise ValueError(f"vllm-probes does not support vLLM {version('vllm')}, which lacks {', '.join(missing)}")


def _faults(place: str, seams: list[str]) -> Iterator[str]:
    module, _, class_name = place.partition(":")
    try:
        owner = getattr(import_module(f"vllm.{module}"), class_name) if class_name else import_module(f"vllm.{module}")
    except (ImportError, AttributeError):
        yield place
        return
    for seam in seams:
        name, is_method, parameters = seam.rstrip(")").partition("(")
        if not is_method:
            is_there = name in inspect.unwrap(vars(owner)["__init__"]).__code__.co_names
        elif is_there := hasattr(owner, name):
            expected = [each for each in parameters.split(", ") if each]
            actual = [each for each in inspect.signature(getattr(owner, name)).parameters if each != "self"]
            is_there = actual[: len(expected)] == expected
        if not is_there:
            yield f"{class_name or module}.{seam}"


def extend[Mixin](instance: object, mixin: type[Mixin]) -> Mixin:
    """For the objects that vLLM builds with no way to name another class."""
    stock = type(instance)
    instance.__class__ = mixin if issubclass(mixin, stock) else type(stock.__name__, (mixin, stock), {})
    return cast(Mixin, instance)
