"""Tiny vision-language models with their processors, chats with images, and transformers' loss on those."""

import json

import numpy as np
import transformers
from PIL import Image

import tiny
import tiny_wrappers
from meshwright_layers.hf.image_processor import load_processor

_VOCAB = 280
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN = {
    "tokens": {
        "image_token": "<pad>",
        "video_token": "<video>",
        "vision_start_token": "<v>",
        "vision_end_token": "</v>",
    },
    "placeholder": "<v><pad></v>",
    "ids": {f"{name}_token_id": f"{name}_token" for name in ("image", "video", "vision_start", "vision_end")},
    "vision": {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 16},
    "processor": ("Qwen3VLProcessor", {}),
    "images": ("Qwen2VLImageProcessor", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}),
}
FAMILIES = {
    "gemma3": {
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "placeholder": "<boi>",
        "ids": {"image_token_index": "image_token", "boi_token_index": "boi_token", "eoi_token_index": "eoi_token"},
        "vision": {"image_size": 24, "patch_size": 4},
        "text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "config": {"mm_tokens_per_image": 9},
        "processor": ("Gemma3Processor", {"image_seq_length": 9}),
        "images": ("Gemma3ImageProcessor", {"size": {"height": 24, "width": 24}}),
    },
    "qwen3_vl": _QWEN
    | {"vision": _QWEN["vision"] | {"deepstack_visual_indexes": [0]}, "text": {"rope_parameters": _ROTARY}},
    "qwen3_5": _QWEN | {"text": {"rope_parameters": _ROTARY | {"partial_rotary_factor": 1.0}}},
    "llava": {
        "tokens": {"image_token": "<image>"},
        "placeholder": "<image>\n",
        "ids": {"image_token_index": "image_token"},
        "vision": {"image_size": 16, "patch_size": 4},
        "processor": (
            "LlavaProcessor",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        ),
        "images": ("CLIPImageProcessor", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "placeholder": "[IMG]",
        "ids": {"image_token_index": "image_token"},
        "vision": {"image_size": 32, "patch_size": 4},
        "processor": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
        "images": ("PixtralImageProcessor", {"size": {"longest_edge": 32}, "patch_size": 4}),
    },
    "idefics3": {
        "tokens": {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
        "placeholder": "<image>",
        "ids": {"image_token_id": "image_token"},
        "vision": {"image_size": 16, "patch_size": 4},
        "config": {"pad_token_id": 1},
        "processor": ("Idefics3Processor", {"image_seq_len": 4}),
        "images": (
            "Idefics3ImageProcessor",
            {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}},
        ),
    },
}


def template(placeholder):
    """As LLaVA's does, it shows a content only if that is a list of parts."""
    return (
        "{% for m in messages %}{{ '<start>' + m['role'] + '\n' }}{% for part in m['content'] %}"
        "{% if part['type'] == 'image' %}{{ " + repr(placeholder) + " }}{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}{{ '<end>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
    )


def save(folder, family):
    """The model, its tokenizer and its processor."""
    parts = FAMILIES[family]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=parts["tokens"],
        chat_template=template(parts["placeholder"]),
    )
    ids = {key: tokenizer.convert_tokens_to_ids(parts["tokens"][name]) for key, name in parts["ids"].items()}
    model = tiny_wrappers.torch_model(
        family,
        text={"vocab_size": _VOCAB, "initializer_range": 0.2, **parts.get("text", {})},
        vision=parts["vision"],
        initializer_range=0.2,
        **ids,
        **parts.get("config", {}),
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor_class, settings = parts["processor"]
    image_class, image_settings = parts["images"]
    files = {
        "processor_config.json": settings,
        "preprocessor_config.json": image_settings | {"image_processor_type": image_class},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values | {"processor_class": processor_class}))
    return folder


def stock_processor(folder):
    try:
        return transformers.AutoProcessor.from_pretrained(folder)
    except ImportError:  # Qwen's has a video processor, which needs torchvision.
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return load_processor(folder, transformers.AutoConfig.from_pretrained(folder), tokenizer)


def write_image(path, seed, size=(24, 16)):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path)
    return path


def message(role, *parts):
    """A part that ends in .png is an image."""
    content = [
        {"type": "image", "path": part} if part.endswith(".png") else {"type": "text", "text": part} for part in parts
    ]
    return {"role": role, "content": content}


def write_chats(folder):
    """Five chats: with one image, with none, with two at once, with one in each turn, and with one in the second."""
    for seed, size in enumerate([(24, 16), (16, 32), (32, 32), (16, 16)]):
        write_image(folder / f"pictures/{seed}.png", seed, size)
    a, b, c, d = (f"pictures/{seed}.png" for seed in range(4))
    turns = [
        [(a, "What?"), ("red",)],
        [("No picture",), ("green green",)],
        [("Both", b, "and", c), ("blue",)],
        [(d, "One"), ("yellow",), ("Two", a), ("red red red",), ("Again",), ("ab",)],
        [("Hello",), ("hi",), (c, "Now?"), ("green",)],
    ]
    chats = [[message(("user", "assistant")[i % 2], *parts) for i, parts in enumerate(chat)] for chat in turns]
    return tiny.write_rows(folder / "chats.jsonl", [{"messages": chat} for chat in chats])


def stock_inputs(processor, messages, folder, **options):
    """What transformers' own way from messages gives, with their paths relative to a folder."""
    messages = json.loads(json.dumps(messages).replace('"path": "', f'"path": "{folder}/'))
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def stock_loss(model, processor, file):
    """The mean loss on the replies of a file's chats, each of which the stock model is given alone."""
    import torch

    total, count = 0, 0
    for line in file.read_text().splitlines():
        messages = json.loads(line)["messages"]
        inputs = stock_inputs(processor, messages, file.parent)
        labels = torch.full_like(inputs["input_ids"], -100)
        for index in range(1, len(messages), 2):
            start = stock_inputs(processor, messages[:index], file.parent, add_generation_prompt=True)["input_ids"]
            end = stock_inputs(processor, messages[: index + 1], file.parent)["input_ids"]
            reply = slice(start.shape[1], end.shape[1] - 1)  # The line break after its end is not trained.
            labels[:, reply] = inputs["input_ids"][:, reply]
        targets = int((labels != -100).sum())
        total = total + model(**inputs, labels=labels).loss * targets
        count += targets
    return total / count
