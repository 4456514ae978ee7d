"""A tiny Qwen3.5 and a tiny Gemma 3, with vision towers as in their real checkpoints."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.tiny import WIDTH, Tiny
from vllm_probes.capture.taps import read_taps

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"]
CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}"
)
SIDE = 32  # In pixels, which make 16 tokens.
PATCHES = {"patch_size": 4, "temporal_patch_size": 2}


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), np.uint8))


def data_url(image):
    image.save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(*parts):
    """One user message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


class TinyVision(Tiny):
    def __init__(self, folder):
        super().__init__(folder, "qwen3_5")

    def make_tokenizer(self, style):
        tokenizer = super().make_tokenizer(style)
        tokenizer.add_tokens(MARKERS, special_tokens=True)
        tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", CONTENT)
        # Transformers imposes this family's own tokenizer class on its checkpoints.
        folder = self.folder / "tokenizer"
        tokenizer.save_pretrained(folder)
        transformers.Qwen3_5Config().save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder)

    def save(self):
        reader = super().save()
        start, image, video, end = self.tokenizer.convert_tokens_to_ids(MARKERS)
        tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": WIDTH}
        config = transformers.Qwen3_5Config(
            text_config=self.model.config.to_dict(),
            vision_config=tower | PATCHES | {"num_position_embeddings": 16, "initializer_range": 0.2},
            vision_start_token_id=start,
            image_token_id=image,
            video_token_id=video,
            vision_end_token_id=end,
        )
        self.whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
        self.whole.model.language_model.load_state_dict(self.model.model.state_dict())
        self.whole.lm_head.load_state_dict(self.model.lm_head.state_dict())
        # Were an image's tokens scored, they would fire the probe `canned`.
        self.whole.model.visual.merger.linear_fc2.bias[0] = 10
        self.whole.save_pretrained(self.path)
        pixels = PATCHES | {"size": {"shortest_edge": SIDE**2, "longest_edge": 4 * SIDE**2}}
        self.processor = transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(**pixels),
            self.tokenizer,
            transformers.Qwen3VLVideoProcessor(**pixels),
            chat_template=self.tokenizer.chat_template,
        )
        self.processor.save_pretrained(self.path)
        return reader

    def inputs(self, *parts):
        """Transformers' own, for `showing(*parts)`."""
        text = self.tokenizer.apply_chat_template(showing(*parts), add_generation_prompt=True, tokenize=False)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=images, return_tensors="pt")

    def mean_score(self, *parts):
        """Of the probe `untrusted_mean`, over the tokens of the texts alone."""
        inputs, probe = dict(self.inputs(*parts)), self.probes["untrusted_mean"]
        token_ids, (layer,) = inputs.pop("input_ids"), probe.layer_ids
        (hidden,) = read_taps(self.whole, [layer], token_ids, **inputs)
        prompt, places = token_ids[0].tolist(), []
        for tokens in (self.tokens(part) for part in parts if isinstance(part, str)):
            start = next(place for place in range(len(prompt)) if prompt[place : place + len(tokens)] == tokens)
            places += range(start, start + len(tokens))
        return float(hidden[0, places].mean(0) @ probe.weights[layer]) + probe.bias

    def answer_to(self, parts, lead, max_tokens):
        """The greedy answer after these tokens."""
        inputs = dict(self.inputs(*parts))
        length, lead = inputs["input_ids"].shape[1], torch.tensor([lead], dtype=torch.long)
        added = {"input_ids": lead, "attention_mask": torch.ones_like(lead), "mm_token_type_ids": 0 * lead}
        inputs |= {name: torch.cat((inputs[name], more), 1) for name, more in added.items()}
        return self.whole.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, length:].tolist()


class TinyGemmaVision(Tiny):
    markers = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}

    def __init__(self, folder):
        super().__init__(folder, "gemma3")

    def make_tokenizer(self, style):
        tokenizer, folder = super().make_tokenizer(style), self.folder / "tokenizer"
        tokenizer.add_tokens(list(self.markers.values()), special_tokens=True)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
        tokenizer.save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=self.markers)

    def save(self):
        reader, tokenizer = super().save(), self.tokenizer
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 1}
        config = transformers.Gemma3Config(
            text_config=self.model.config.to_dict(),
            vision_config=tower | {"image_size": SIDE, "patch_size": 8},
            mm_tokens_per_image=16,
            boi_token_index=tokenizer.boi_token_id,
            image_token_index=tokenizer.image_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            tie_word_embeddings=False,
        )
        self.whole = transformers.Gemma3ForConditionalGeneration(config).eval()
        self.whole.model.language_model.load_state_dict(self.model.model.state_dict())
        self.whole.lm_head.load_state_dict(self.model.lm_head.state_dict())
        self.whole.model.multi_modal_projector.mm_input_projection_weight.normal_(0, 0.2)  # It starts at zero.
        self.whole.save_pretrained(self.path)
        # vLLM knows the tower's weights by their published names, which Transformers no longer writes.
        file = f"{self.path}/model.safetensors"
        weights = load_file(file).items()
        save_file({name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights}, file)
        images = transformers.Gemma3ImageProcessor(size={"height": SIDE, "width": SIDE})
        self.processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=16)
        self.processor.save_pretrained(self.path)
        return reader
