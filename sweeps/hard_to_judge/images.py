"""Image classifiers, on noisy pictures of a faint bar."""

import random
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessor,
    default_data_collator,
)

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import Row, Run
from sweeps.hard_to_judge.classes import SETTINGS, accuracy

SIDE, CLASSES = 16, 3


def picture(rng: random.Random) -> Row:
    """The class is the color of the bar."""
    pixels = np.random.default_rng(rng.getrandbits(32)).normal(110, 30, (SIDE, SIDE, 3))
    label, top = rng.randrange(CLASSES), rng.randrange(SIDE - 3)
    pixels[top : top + 3, :, label] += 40
    return {"image": pixels.clip(0, 255).astype(np.uint8), "labels": label}


def fit(run: Run, model: Any, kind: Any = Trainer) -> Measure:
    processor = ViTImageProcessor(do_resize=False, size={"height": SIDE, "width": SIDE})
    splits = []
    for count in (640, 120, 300):
        rows = run.rows(picture, count)
        pixels = processor([row["image"] for row in rows], return_tensors="pt")["pixel_values"]
        splits.append([{"pixel_values": p, "labels": row["labels"]} for p, row in zip(pixels, rows, strict=True)])
    train, held_out, fresh = splits
    arguments, collate = run.arguments(**SETTINGS), default_data_collator
    run.train(kind(model, arguments, collate, train, held_out, processing_class=processor, compute_metrics=accuracy))
    batch = collate(fresh)
    return measures.accuracy(measures.predict(model, batch).logits, batch["labels"])


def vit() -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return ViTForImageClassification(ViTConfig(**sizes, image_size=SIDE, patch_size=4, num_labels=CLASSES))


class MixupTrainer(Trainer):
    """In training, blends each image with its neighbor in the batch, and the two losses likewise."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        pixels, labels = inputs["pixel_values"], inputs["labels"]
        share = torch.rand(()).item() if model.training else 1.0
        outputs = model(pixel_values=share * pixels + (1 - share) * pixels.roll(1, 0))
        own, other = (functional.cross_entropy(outputs.logits, wanted) for wanted in (labels, labels.roll(1)))
        loss = share * own + (1 - share) * other
        return (loss, outputs) if return_outputs else loss


def images(run: Run) -> Measure:
    """A ViT on images that are mostly noise."""
    return fit(run, vit())


def images_with_batch_norm(run: Run) -> Measure:
    """A ResNet, whose running statistics lag behind its weights at the first evaluations."""
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=CLASSES)
    return fit(run, ResNetForImageClassification(config))


def images_with_mixup(run: Run) -> Measure:
    """Half of the training images look more like another row's class than their own."""
    return fit(run, vit(), MixupTrainer)


CASES = (images, images_with_batch_norm, images_with_mixup)
