"""Models, data and Trainers that several recipes share."""

import datasets
import torch
import transformers as hf

from tests import kit

IMAGE = kit.MASK
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 8,
    "patch_size": 4,
}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def trl_trainer(folder, cls, config, data, net=None, tokenizer=None, args=None, **kwargs):
    built = cls(
        model=kit.model() if net is None else net,
        args=kit.arguments(folder, config, **args or {}),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer or kit.tokenizer(),
        **kwargs,
    )
    built.remove_callback(hf.PrinterCallback)
    return built


def llava():
    """An image gives four features."""
    text, vision = kit.model().config, hf.CLIPVisionConfig(**VISION)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE, vision_feature_layer=-1)
    return hf.LlavaForConditionalGeneration(config)


def captions():
    return [
        {"input_ids": [kit.BOS, *[IMAGE] * 4, *row["input_ids"]], "pixel_values": noise(3, 8, 8, seed=i)}
        for i, row in enumerate(kit.rows())
    ]


def collate_captions(rows, limit=None):
    batch = kit.collate([{"input_ids": row["input_ids"][:limit]} for row in rows])
    batch["labels"][batch["input_ids"] == IMAGE] = -100
    return {**batch, "pixel_values": torch.stack([row["pixel_values"] for row in rows])}
