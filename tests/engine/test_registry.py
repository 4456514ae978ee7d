"""Walks vLLM's registry: each architecture is read from aux states, hooked where that is right, or refused by name.

Most of these models need a GPU, so the tests judge their classes and source, and build none.
"""

import ast
import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # vLLM's imports.

AUX, HOOKS, REFUSED = "aux states", "hooks", "refused"
POPULAR = {
    AUX: """DeepseekV3ForCausalLM DeepseekV32ForCausalLM DeepseekV4ForCausalLM DeepseekV41ForCausalLM Gemma4ForCausalLM
        Glm5NextForCausalLM GlmMoeDsaForCausalLM GptOssForCausalLM GraniteForCausalLM KimiK25ForConditionalGeneration
        KimiLinearForCausalLM Llama4ForCausalLM MiniMaxM2ForCausalLM MiniMaxM3SparseForCausalLM MistralForCausalLM
        NemotronHForCausalLM Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM
        Qwen3VLForConditionalGeneration Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration""",
    HOOKS: """FalconH1ForCausalLM Gemma3ForCausalLM Glm4MoeForCausalLM GraniteMoeHybridForCausalLM Lfm2ForCausalLM
        Lfm2MoeForCausalLM MixtralForCausalLM OlmoHybridForCausalLM""",
    REFUSED: "Gemma3nForCausalLM LongcatFlashForCausalLM Qwen4ExpForCausalLM Step3p5ForCausalLM ZayaForCausalLM",
}
# These choose their aux states with code of their own. Each was read, and its faults are in `architectures`.
REVIEWED_DECODERS = """Cohere2MoeModel DeepseekV2Model DeepseekV32Model DeepseekV4Model ErgoModel Glm5NextModel
    Inkling2LoopModel Inkling2Model KimiLinearModel MiniMaxM3Model MistralLarge4Model MuseSparkModel Qwen3_5Model"""
# As in `hidden_states, residual = self.input_layernorm(hidden_states, residual)`.
FUSED_ADD = re.compile(r"\w+, residual = self\.\w+\(\s*\w+, residual\b")
OWN_ADD = re.compile(r"hidden_states = residual \+ \w+\s+return")  # Cohere's norm only passes the residual through.


@cache
def architectures():
    """The class of each that generates text, as on an NVIDIA GPU. None if it cannot be imported here."""
    from vllm.model_executor.models import registry

    import_module("vllm_probes.portable.worker")  # It must precede vLLM's models in a process that runs engines.
    found = {}
    for name, (module, class_name) in (registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS).items():
        module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
        found[name] = _imported(f"{module}.nvidia.model", class_name) or _imported(module, class_name)
    return found


def _imported(module, name):
    try:
        return getattr(import_module(module), name, None)
    except (ImportError, NotImplementedError):
        return None


def layers_of(model):
    """The classes of decoder layers that are defined beside it or its bases."""
    modules = {inspect.getmodule(kind) for kind in model.__mro__ if kind.__module__.startswith("vllm.")}
    return {
        kind
        for module in modules
        for name, kind in vars(module).items()
        if re.search("(Layer|Block|Hybrid)$", name) and inspect.isclass(kind) and issubclass(kind, nn.Module)
    }


def stream_of(layer):
    """How a hook would read it. None if it is refused, which must be by name."""
    from vllm_probes.engine.worker.streams import LayerStream

    try:
        return LayerStream(layer.__new__(layer))
    except ValueError as error:
        assert f"does not support {layer.__name__} " in str(error)
        return None


def treatment(model):
    from vllm.model_executor.models.interfaces import supports_eagle3

    streams = list(map(stream_of, layers_of(model)))
    return AUX if supports_eagle3(model) else HOOKS if any(streams) else REFUSED


@cache
def decoder_sources():
    """Each class's name and source. This reaches those that cannot be imported here, such as Mistral Large 4."""
    import vllm

    root, sources = Path(vllm.__file__).parent, []
    for file in (*root.glob("models/**/*.py"), *root.glob("model_executor/models/*.py")):
        text = file.read_text()
        if re.search("aux_hidden_state_layers|_maybe_add_hidden_state", text) and not {"amd", "xpu"} & {*file.parts}:
            classes = (node for node in ast.parse(text).body if isinstance(node, ast.ClassDef))
            sources += [(node.name, ast.unparse(node)) for node in classes]
    return sources


def test_every_architecture_has_its_treatment():
    found = {name: treatment(model) for name, model in architectures().items() if model}
    expected = {name: way for way, names in POPULAR.items() for name in names.split()}
    assert {name: found.get(name) for name in expected} == expected
    assert len(found) >= 0.98 * len(architectures())


def test_a_hook_adds_the_residual_just_where_the_layer_defers_that():
    from vllm_probes.engine.worker.architectures import DEFERRING_LAYERS, WHOLE_LAYERS

    layers = {layer for model in architectures().values() if model for layer in layers_of(model)}
    hooked = {
        layer: stream for layer in layers if layer.__module__.startswith("vllm.") and (stream := stream_of(layer))
    }
    assert {layer.__name__ for layer in hooked} == DEFERRING_LAYERS | WHOLE_LAYERS
    for layer, stream in hooked.items():
        source = inspect.getsource(layer.forward)
        defers = bool(FUSED_ADD.search(source)) and not OWN_ADD.search(source)
        assert defers == (stream.residual_index is not None), layer
        assert not re.search("fused_allreduce|sequence_parallel|reduce_scatter", source), layer


def test_every_decoder_that_makes_its_own_aux_states_was_reviewed():
    own = {name for name, source in decoder_sources() if " in self.aux_hidden_state_layers" in source}
    assert own - {"EagleModelMixin"} == set(REVIEWED_DECODERS.split())


def test_a_steerable_decoder_shows_the_very_tensors_that_its_next_layer_reads():
    from vllm_probes.engine.worker.architectures import STEERABLE_DECODERS

    seen = set()
    for name, source in decoder_sources():
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        for call in calls if name in STEERABLE_DECODERS else ():
            if ast.unparse(call.func) == "self._maybe_add_hidden_state":
                hidden, residual = map(ast.unparse, call.args[2:])
                assert hidden in ("hidden_states", "x") and residual in ("residual", "None"), name
                seen.add(name)
    assert seen == STEERABLE_DECODERS


@pytest.mark.parametrize(
    ("architecture", "name", "ranks", "tap", "fault"),
    [
        ("DeepseekV3ForCausalLM", "DeepseekV2Model", 2, 0, "first layer's input"),
        ("DeepseekV32ForCausalLM", "DeepseekV32Model", 1, 0, "first layer's input"),
        ("DeepseekV32ForCausalLM", "DeepseekV32Model", 1, 8, "last layer's output"),
        ("DeepseekV32ForCausalLM", "DeepseekV32Model", 2, 4, "partial sums"),
        ("DeepseekV4ForCausalLM", "DeepseekV4Model", 2, 0, "first layer's input"),
        ("KimiLinearForCausalLM", "KimiLinearModel", 2, 0, "first layer's input"),
    ],
)
def test_a_tap_that_would_be_wrong_is_refused_by_name(architecture, name, ranks, tap, fault):
    from vllm.config import ParallelConfig

    from vllm_probes.engine.worker.taps import check_aux_states

    kind = getattr(inspect.getmodule(architectures()[architecture]), name)
    decoder = kind.__new__(kind)
    nn.Module.__init__(decoder)
    check_aux_states(decoder, 8, ParallelConfig(), [4])
    with pytest.raises(ValueError, match=f"cannot read {name}: .*{fault}"):
        check_aux_states(decoder, 8, ParallelConfig(tensor_parallel_size=ranks), [tap])
