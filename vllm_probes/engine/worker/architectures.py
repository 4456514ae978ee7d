"""What vLLM's model classes do with the residual stream, as read from their source. Any other class is refused."""

# Layers that leave their last addition to the next layer's norm. The stream is `hidden_states + residual`.
DEFERRING_LAYERS = frozenset(
    [
        "BailingMoeBlock",
        "DeciLMDecoderLayer",
        "DomynEdgeDecoderLayer",
        "Ernie4_5_MoeDecoderLayer",
        "ExaoneMoeDecoderLayer",
        "Gemma2DecoderLayer",
        "Gemma3DecoderLayer",
        "Glm4DecoderLayer",
        "Glm4MoeDecoderLayer",
        "Glm4MoeLiteDecoderLayer",
        "HYV3DecoderLayer",
        "InternLMDecoderLayer",
        "Lfm2AttentionDecoderLayer",
        "Lfm2MoeAttentionDecoderLayer",
        "Lfm2MoeShortConvDecoderLayer",
        "Lfm2ShortConvDecoderLayer",
        "LlamaDecoderLayer",
        "MistralDecoderLayer",
        "MixtralDecoderLayer",
        "NemotronDecoderLayer",
        "Qwen3DecoderLayer",
        "Qwen3MoeDecoderLayer",
        "Rnj1DecoderLayer",
        "SolarDecoderLayer",
        "Step3TextDecoderLayer",
    ]
)
# Layers whose `hidden_states` is the whole stream, whatever else they pass. So are those of the Transformers backend.
WHOLE_LAYERS = frozenset(
    [
        "BloomBlock",
        "CohereDecoderLayer",
        "Exaone4DecoderLayer",
        "FalconDecoderLayer",
        "FalconH1ParallelHybrid",
        "GLMBlock",
        "GPT2Block",
        "GraniteDecoderLayer",
        "GraniteMoeHybridAttentionDecoderLayer",
        "GraniteMoeHybridMambaDecoderLayer",
        "HyperCLOVAXDecoderLayer",
        "OlmoHybridDecoderLayer",
        "OPTDecoderLayer",
        "OrionDecoderLayer",
        "PhiMoEDecoderLayer",
    ]
)
# Decoders that give `_maybe_add_hidden_state` the very tensors that the next layer reads, so an edit there steers.
STEERABLE_DECODERS = frozenset(
    [
        "AfmoeModel",
        "ApertusModel",
        "Gemma4Model",
        "GptOssModel",
        "GraniteModel",
        "GraniteMoeModel",
        "GraniteMoeSharedModel",
        "K2HorizonModel",
        "LagunaModel",
        "Lfm3Model",
        "LlamaModel",
        "MiMoV2Model",
        "MiniCPMModel",
        "MiniMaxM2Model",
        "MuseGlimmerModel",
        "NemotronHModel",
        "Qwen3_5Model",
        "Qwen3Model",
        "Qwen3MoeModel",
        "Qwen3NextModel",
        "RicursiveModel",
        "StepDecoderModel",
    ]
)
# Decoders whose aux states lack the first layer's input. The last three return the embeddings without a copy,
# and their first layer then adds to those in place.
WITHOUT_FIRST_TAP = frozenset(
    ["DeepseekV2Model", "DeepseekV4Model", "DeepseekV32Model", "Glm5NextModel", "KimiLinearModel"]
)
# Decoders whose aux states lack the last layer's output.
WITHOUT_LAST_TAP = frozenset(["DeepseekV32Model", "ErgoModel", "Inkling2Model"])
# Under tensor parallelism their aux states are one rank's partial sum, unless the experts are sequence-parallel.
PARTIAL_DECODERS = frozenset(["DeepseekV32Model"])


def is_one_of(module: object, names: frozenset[str]) -> bool:
    """Or derived from one."""
    return any(kind.__name__ in names for kind in type(module).__mro__)
