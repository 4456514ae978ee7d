"""Chat templates in each family's style, and a small tokenizer to go with them."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.sentences import SENTENCES

# Single tokens that the tests' probes look for, so that a prompt can choose its route.
TRIGGERS = ["$canned", "$long", "$prefix", "$report", "$steer", "$project", "$leak"]


def _template(turn, opening="", prompt=""):
    return (
        opening
        + "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + prompt
        + "{% endif %}"
    )


STYLES = {
    "chatml": (
        ["<|im_end|>", "<|im_start|>"],
        _template(
            "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}", prompt="<|im_start|>assistant{{ '\n' }}"
        ),
    ),
    # Tool results share one user turn, and an option adds an empty thought to the generation prompt.
    "qwen": (
        ["<|im_end|>", "<|im_start|>", "<tool_response>", "</tool_response>"],
        _template(
            "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
            "{{ '\n' }}<tool_response>\n{{ m.content }}\n</tool_response>"
            "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{{ '\n' }}{% endif %}"
            "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endif %}",
            prompt="<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>{{ '\n\n' }}{% endif %}",
        ),
    ),
    "llama": (
        ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"],
        _template(
            "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else "
            "m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>",
            "<|begin_of_text|>",
            "<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}",
        ),
    ),
    "mistral": (
        [
            "</s>",
            "<s>",
            "[INST]",
            "[/INST]",
            "[SYSTEM_PROMPT]",
            "[/SYSTEM_PROMPT]",
            "[TOOL_RESULTS]",
            "[/TOOL_RESULTS]",
        ],
        _template(
            "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
            "{% elif m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
            "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content "
            "}}[/TOOL_RESULTS]{% else %}{{ m.content }}</s>{% endif %}",
            "<s>",
        ),
    ),
    # The markers are ordinary text.
    "legacy": (
        ["</s>", "<s>"],
        _template(
            "{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]{% "
            "elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}",
            "<s>",
        ),
    ),
    # No system or tool role.
    "gemma": (
        ["<end_of_turn>", "<bos>", "<start_of_turn>"],
        _template(
            "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('role not supported') }}{% endif %}"
            "<start_of_turn>{{ 'model' if m.role == 'assistant' else "
            "'user' }}\n{{ m.content | trim }}<end_of_turn>{{ '\n' }}",
            "<bos>",
            "<start_of_turn>model{{ '\n' }}",
        ),
    ),
    "granite": (
        ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"],
        _template(
            "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{{ '\n' }}",
            prompt="<|start_of_role|>assistant<|end_of_role|>",
        ),
    ),
}


def make_tokenizer(style):
    specials, template = STYLES[style]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=496,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*SENTENCES, *["user\n\nassistant\n\nsystem"] * 30], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=specials[0], pad_token=specials[0], chat_template=template
    )
    tokenizer.add_tokens([*TRIGGERS, "<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer
