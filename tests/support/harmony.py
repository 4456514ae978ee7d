"""A tiny gpt-oss that knows just enough Harmony to think, answer and call a tool."""

from itertools import count

import torch
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.tiny import PREFIX, Tiny
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.cli.served_template import served_renderer

# Harmony's vocabulary is fixed, so ordinary words are the triggers.
WORDS = {
    "canned": " banana",
    "long": " mango",
    "prefix": " lemon",
    "report": " cherry",
    "steer": " peach",
    "project": " grape",
    "leak": " walnut",
}
FIRST_MARKER, LAST_MARKER = 199998, 200018
# What the model says after each token. With a presence penalty it says the second when it has used the first.
SCRIPT = {
    "assistant": ["<|channel|>"],
    "<|channel|>": ["analysis", "final"],
    "analysis": ["<|message|>"],
    "final": ["<|message|>"],
    "<|message|>": ["Think", "Answer"],
    "Think": ["<|end|>"],
    "<|end|>": ["<|start|>"],
    "<|start|>": ["assistant"],
    "Answer": [" done"],
    PREFIX[-1]: [" done"],
    " done": ["<|return|>"],
    " aloud": [WORDS["leak"]],
    " rash": [WORDS["leak"]],
    WORDS["leak"]: ["<|return|>"],
    "comment": ["ary"],
    "ary": [" to"],
    " to": ["="],
    "=": ["functions"],
    "functions": [".f"],
    ".f": ["<|message|>"],
    "{": ["}"],
    "}": ["<|call|>"],
    " secret": [WORDS["leak"]],
}
# What it says instead, if a request's `logit_bias` favours that.
FORKS = {"Think": " aloud", "Answer": " rash", "<|channel|>": "comment", "<|message|>": "{", "{": " secret"}
FORK_BIAS = 10


class TinyHarmony(Tiny):
    trigger_texts = list(WORDS.values())

    def __init__(self, folder):
        self.encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
        super().__init__(folder, "gpt_oss", eos_token_id=[self.token("<|return|>"), self.token("<|call|>")])

    def token(self, text):
        (token,) = self.encoding.encode(text, allowed_special="all")
        return token

    def make_tokenizer(self, style):
        """Harmony's tokens with no merges, so a word that is not one token is spelled in bytes."""
        letters = bytes_to_unicode()
        pieces = (self.encoding._inner.decode_bytes([token]) for token in range(FIRST_MARKER))
        vocabulary = {"".join(map(letters.get, piece)): token for token, piece in enumerate(pieces)}
        core = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens([self.encoding.decode([token]) for token in range(FIRST_MARKER, LAST_MARKER + 1)])
        return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|return|>")

    def save(self):
        for name, parameter in self.model.named_parameters():
            if name.endswith("sinks"):  # Large enough to matter,
                parameter.normal_(2, 1)
            elif name.endswith("gate_up_proj_bias"):  # and to reach the experts' clamp.
                parameter.normal_(0, 4)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.1)
        self._write_script()
        super().save()
        return TransformersReader(self.model, served_renderer(self.path, None))

    def _write_script(self):
        """Each token of the script gets a coordinate that outweighs all else. The last norm scales it to 8."""
        embedding, head = self.model.get_input_embeddings().weight, self.model.lm_head.weight
        head *= 10  # So that elsewhere the model does not fall into the script.
        for axis, (text, successors) in zip(count(len(WORDS)), SCRIPT.items()):
            embedding[self.token(text), axis] = 500
            logits = dict(zip(successors, (40, 39), strict=False)) | ({FORKS[text]: 34} if text in FORKS else {})
            head[:, axis] = 0
            head[list(map(self.token, logits)), axis] = torch.tensor(list(logits.values())) / 8
        head[[self.token(text) for texts in SCRIPT.values() for text in texts], len(WORDS) + len(SCRIPT) :] = 0

    def taking(self, *forks):
        """Request options that make the model say these, where it has the choice."""
        return {"logit_bias": {str(self.token(fork)): FORK_BIAS for fork in forks}}
