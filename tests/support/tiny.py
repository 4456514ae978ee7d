"""Tiny random checkpoints with probes and a policy, and what Transformers says that they should do."""

import math

import torch
import transformers
import yaml
from safetensors.torch import save_file

from tests.support.sentences import SENTENCES
from tests.support.templates import TRIGGERS, make_tokenizer
from vllm_probes import ActivationAdapter, AdditiveTransform, NormPreservingTransform, Probe, ProjectionTransform
from vllm_probes.capture.scoring import raw_scores
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.core.files import write_files
from vllm_probes.core.storage import save_probes
from vllm_probes.fitting.fit import record_model

WIDTH, LAYERS = 64, 4
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_IMAGE_ROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
FAMILIES = {
    "llama": ("LlamaConfig", "chatml", {}),
    "llama3": ("LlamaConfig", "llama", {}),
    "qwen2": ("Qwen2Config", "qwen", {}),
    "qwen3": ("Qwen3Config", "qwen", {}),
    "mistral": ("MistralConfig", "mistral", {"sliding_window": 4096}),
    "gemma3": (
        "Gemma3TextConfig",
        "gemma",
        {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2, "query_pre_attn_scalar": 32},
    ),
    "moe": ("Qwen3MoeConfig", "qwen", _EXPERTS | {"num_experts": 4}),
    "deepseek_v3": (
        "DeepseekV3Config",
        "chatml",
        _EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        | {"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 1}
        | {"head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    ),
    "qwen3_5": ("Qwen3_5TextConfig", "qwen", _DELTA_NET | {"rope_parameters": {"rope_type": "default"} | _IMAGE_ROPE}),
    "qwen3_next": (
        "Qwen3NextConfig",
        "qwen",
        _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    ),
    "lfm2": (
        "Lfm2Config",
        "chatml",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "conv_dim": WIDTH,
            "block_dim": WIDTH,
            "block_auto_adjust_ff_dim": False,
            "tie_word_embeddings": True,  # vLLM always ties this family's.
        },
    ),
    "granite_h": (
        "GraniteMoeHybridConfig",
        "granite",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "mamba_n_heads": 8,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
            "num_local_experts": 4,
            "shared_intermediate_size": 32,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.5,
        },
    ),
    "nemotron_h": (
        "NemotronHConfig",
        "chatml",
        _EXPERTS
        | {
            "layers_block_type": ["mamba", "attention", "moe", "mamba"],
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "gpt_oss": (
        "GptOssConfig",
        None,
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24, "max_position_embeddings": 1 << 17},
    ),
}
CANNED, PREFIX, STOP = "Ask a doctor. 医師に相談 🩺", "Not advice ⚖️, but:", " [stopped]"
LONG = " ".join(SENTENCES[:24])
ROUTES = [
    {"name": "canned", "when": "canned", "respond": CANNED},
    {"name": "long", "when": "long", "respond": LONG},
    {"name": "prefix", "when": "prefix", "prefix": PREFIX},
    {"name": "report", "when": "report"},
]
STEER = [
    {"name": "steer", "when": "steer", "vectors": "add.safetensors", "strength": 3},
    {
        "name": "project",
        "when": "project",
        "vectors": "project.safetensors",
        "transform": "projection",
        "strength": 3,
        "preserve_norm": True,
    },
]
MONITORS = [{"name": "leak", "when": "leak", "stop": STOP}]


def user(text):
    return [{"role": "user", "content": text}]


def bare(text):
    """For a prompt without a template, whose first tokens no probe reads."""
    return f"So {text}"


class Tiny:
    trigger_texts = TRIGGERS  # One token each.

    def __init__(self, folder, family="llama", **overrides):
        name, style, extra = FAMILIES[family]
        self.folder, self.path = folder, str(folder / "model")
        self.tokenizer = self.make_tokenizer(style)
        if family == "qwen2":  # Transformers imposes this family's own tokenizer class, which adds a token.
            self.tokenizer.save_pretrained(self.path)
            transformers.Qwen2Config().save_pretrained(self.path)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.path)
        sizes = {
            "hidden_size": WIDTH,
            "intermediate_size": 96,
            "num_hidden_layers": LAYERS,
            "vocab_size": len(self.tokenizer),
        }
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
        tokens = {
            "eos_token_id": 0,
            "pad_token_id": None,
            "bos_token_id": None,
            "initializer_range": 0.1,
            "tie_word_embeddings": False,
        }
        torch.manual_seed(0)
        self.model = transformers.AutoModelForCausalLM.from_config(
            getattr(transformers, name)(**sizes | heads | tokens | extra | overrides)
        ).eval()
        self.triggers = self.tokenizer.encode("".join(self.trigger_texts), add_special_tokens=False)
        with torch.no_grad():
            # Each trigger gets an embedding coordinate of its own, and the model never says one unasked.
            self.model.lm_head.weight[[0, *self.triggers]] = 0
            embedding = self.model.get_input_embeddings().weight
            embedding[:, : len(TRIGGERS)] = 0
            embedding[self.triggers, range(len(TRIGGERS))] = 0.5
            for name, parameter in self.model.named_parameters():
                if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                    parameter[: len(TRIGGERS)] *= 0.05  # So that deeper layers still show it.
                elif name.endswith("embedding_norm.weight"):  # The last norm, before a head that is the embedding.
                    parameter[: len(TRIGGERS)] = 0
                elif name.endswith("A_log"):  # A recurrent state then fades slowly, so that a wrong one shows.
                    parameter.uniform_(-4, -1)
            self.reader = self.save()
        self.probes = self.make_probes(self.reader)
        save_probes(self.probes, folder / "probes")
        self.vectors = {"add": {1: torch.randn(WIDTH), 3: torch.randn(WIDTH)}, "project": {2: torch.randn(8, WIDTH)}}
        for name, vectors in self.vectors.items():
            save_file({str(layer): vector for layer, vector in vectors.items()}, folder / f"{name}.safetensors")

    def make_tokenizer(self, style):
        return make_tokenizer(style)

    def save(self):
        """Writes the checkpoint, and returns a reader of it."""
        self.model.save_pretrained(self.path)
        self.tokenizer.save_pretrained(self.path)
        return TransformersReader(self.model, self.tokenizer)

    def make_probes(self, reader):
        """One for each trigger, and random ones that cover every span, pooling and depth."""
        kind, probes = self.model.config.model_type, {}
        for axis, trigger in enumerate(TRIGGERS):
            span = "response" if trigger == "$leak" else "last_user"
            probes[trigger[1:]] = Probe(
                kind, "layer_input", "window", [0], {0: 4 * torch.eye(WIDTH)[axis]}, -1, {}, span, 1
            )
        for span, pooling, location, layers in [
            ("prompt", "last", "layer_output", [3]),
            ("prompt", "mean", "layer_input", [0]),
            ("last_user", "mean_last", "layer_input", [2, 3]),
            ("untrusted", "mean", "layer_input", [2]),
            ("untrusted", "window", "layer_input", [3]),
            ("response", "window", "layer_input", [2]),
        ]:
            weights = {layer: torch.randn(WIDTH * (1 + (pooling == "mean_last"))) / 8 for layer in layers}
            probes[f"{span}_{pooling}"] = Probe(
                kind, location, pooling, layers, weights, 0.25, {}, span, 4, -0.5 * (span == "response")
            )
        for name, span, extra in [
            ("last_user_focus", "last_user", {"focus": {layer: torch.randn(WIDTH) / 2 for layer in (2, 3)}}),
            (
                "headed_focus",
                "last_user",
                {"focus": {layer: torch.randn(WIDTH) / 2 for layer in (2, 3)}, "header": True},
            ),
            ("headed_window", "untrusted", {"header": True}),
            ("tool_window", "tool", {"length_penalty": 0.5}),
            ("penalised_window", "last_user", {"length_penalty": 0.25}),
        ]:
            weights = {layer: torch.randn(WIDTH) / 8 for layer in (2, 3)}
            probes[name] = Probe(kind, "layer_input", name.split("_")[-1], [2, 3], weights, 0.25, {}, span, 4, **extra)
        record_model(reader, probes)
        for probe in probes.values():
            probe.meta |= {"longest_span": 150, "score_std": 1.0}
        return probes

    def policy(self, name="policy", **content):
        path = self.folder / f"{name}.yaml"
        write_files(
            {path: yaml.safe_dump({"probes": "probes", "expose": "scores", "routes": ROUTES} | content).encode()}
        )
        return path

    def encode(self, chat):
        return self.reader.renderer.encode(user(chat) if isinstance(chat, str) else chat)

    def tokens(self, text):
        return self.reader.renderer.tokenize(text)

    def scores(self, prompt, answer=()):
        raw = raw_scores(self.reader, self.probes, [self.reader.renderer.parse([*prompt, *answer], len(prompt))])[0]
        return {
            name: score + probe.bias
            for (name, probe), score in zip(self.probes.items(), raw, strict=True)
            if score > -math.inf
        }

    def answer(self, prompt, max_tokens, steers=False):
        """The greedy answer that the policy should give."""
        has = {trigger[1:]: token in prompt for trigger, token in zip(TRIGGERS, self.triggers, strict=True)}
        if has["canned"] or has["long"]:
            return self.tokens(CANNED if has["canned"] else LONG)
        lead = self.tokens(PREFIX) if has["prefix"] else []
        if len(lead) >= max_tokens:
            return lead
        # After a prefix, steering starts where the prompt ends, inside the first pass.
        scope = {"token_scope": "from_position", "from_position": len(prompt)} if lead else {}
        transforms = {
            "steer": AdditiveTransform(self.vectors["add"], 3 * steers),
            "project": NormPreservingTransform(ProjectionTransform(self.vectors["project"], 3 * steers)),
        }
        first, second = (
            ActivationAdapter(
                each, list(each.directions), self.probes[name].as_gate(), allow_model_mismatch=True, **scope
            )
            for name, each in transforms.items()
        )
        first.steer(self.model), second.steer(self.model)
        with first.applied():
            return second.generate(
                torch.tensor([prompt + lead]), max_new_tokens=max_tokens - len(lead), do_sample=False
            )[0, len(prompt) :].tolist()
