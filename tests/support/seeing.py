"""Tiny random models with image encoders, and what transformers makes of the same images."""

import base64
import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from jax_moe_offload.models.vision.gemma import GemmaTower
from jax_moe_offload.models.vision.qwen import QwenTower
from support import convertible
from support.checkpoints import PLAIN, VOCABULARY, update_json

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
FIRST_ID = VOCABULARY + 1 + len(convertible.SPECIAL)  # of the three tokens for images
_QWEN = dict(depth=2, hidden_size=24, num_heads=2, intermediate_size=28, num_position_embeddings=25, patch_size=16)
_GEMMA = dict(
    num_hidden_layers=2,
    hidden_size=24,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=12,
    intermediate_size=28,
    patch_size=4,
    position_embedding_size=900,
    standardize=True,
)
_SECTIONS = dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5, mrope_section=[4, 3, 1])


class Reference:
    """It saves a checkpoint in `folder`. `encoder` changes that config, and `changes` the language model's."""

    def __init__(self, family, folder, encoder=None, **changes):
        vision = (_GEMMA if family == "gemma4" else _QWEN) | (encoder or {})
        if family == "gemma4":
            own = dict(sliding_window=80, use_bidirectional_attention="vision", pad_token_id=0, vocab_size=FIRST_ID + 3)
            self.processor, kind = (
                Gemma4ImageProcessorPil(patch_size=vision["patch_size"], max_soft_tokens=140),
                GemmaTower,
            )
        else:
            own = dict(head_dim=32, rope_parameters=_SECTIONS, indexer_head_dim=16)
            size, colours = {"shortest_edge": 2**16, "longest_edge": 2**22}, ([0.4, 0.5, 0.6], [0.3, 0.5, 0.7])
            self.processor = Qwen2VLImageProcessorPil(
                size=size, patch_size=16, image_mean=colours[0], image_std=colours[1]
            )
            kind = QwenTower
        text = convertible.save(family, folder, **own | changes)
        config = transformers.AutoConfig.for_model(
            family,
            text_config=text.config.to_dict(),
            vision_config=vision | {"out_hidden_size": text.config.hidden_size},
            image_token_id=FIRST_ID + 1,
            tie_word_embeddings=text.config.tie_word_embeddings,
        )
        self.model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32, **PLAIN).eval()
        generator = torch.Generator().manual_seed(1)
        for name, tensor in self.model.state_dict().items():
            if "visual" in name or "vision" in name:
                is_scale = tensor.ndim == 1 and not name.endswith("bias")
                tensor.normal_(
                    float(is_scale), 0.3 if tensor.ndim == 1 else tensor[0].numel() ** -0.5, generator=generator
                )
                tensor *= 100 if "embedding_table" in name else 1
        self.model.model.language_model.load_state_dict(text.model.state_dict())
        self.model.lm_head.load_state_dict(text.lm_head.state_dict())
        self.model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.processor.to_dict()))
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(kind.spellings))
        tokenizer.save(str(folder / "tokenizer.json"))
        update_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)

    @torch.no_grad()
    def logprobs(self, token_ids, images):
        """It raises unless the ids have as many placeholders as transformers makes tokens of these images."""
        inputs, ids = self.processor(images, return_tensors="pt"), torch.tensor([token_ids])
        inputs.pop("num_soft_tokens_per_image", None)
        logits = self.model(ids, mm_token_type_ids=(ids == FIRST_ID + 1).int(), **inputs).logits
        return logits[0].log_softmax(-1).numpy()


def noise(width, height, seed=0):
    """Patches of colour, so that scaling it down leaves them different."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 7 + 1, width // 7 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(piece):
    """Of a message, from a text or an image."""
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image_url", "image_url": {"url": data_url(saved(piece))}}


def asking(*pieces):
    return [{"role": "user", "content": list(map(part, pieces))}]
