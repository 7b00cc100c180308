"""The recipe for ViT, on drawn shapes."""

import random

import torch
from PIL import Image, ImageDraw
from transformers import Trainer, ViTForImageClassification, ViTImageProcessor, default_data_collator

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import Row, Run
from sweeps.checkpoints.recipe import RESIZED, SETTINGS, accuracy, freeze_below, splits

VIT = "google/vit-base-patch16-224"
SHAPES = ["circle", "square", "triangle"]
SIDE = 64


def shape(rng: random.Random) -> Row:
    light, dark = (tuple(rng.randint(low, low + 100) for _ in range(3)) for low in (155, 0))
    image, target = Image.new("RGB", (2 * SIDE, 2 * SIDE), light), rng.randrange(len(SHAPES))
    radius = rng.randint(36, 52)
    x, y = (rng.randint(radius, 2 * SIDE - radius) for _ in range(2))
    corners = {"circle": 60, "square": 4, "triangle": 3}[SHAPES[target]]
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, rotation=rng.randint(-10, 10), fill=dark)
    return {"image": image, "target": target}


def save_for_small_images() -> None:
    """Interpolates the position embeddings, so that an image is 17 tokens and not 197."""
    model = ViTForImageClassification.from_pretrained(VIT)
    embeddings = model.vit.embeddings
    tokens = torch.empty(1, 1 + (SIDE // model.config.patch_size) ** 2, model.config.hidden_size)
    embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(tokens, SIDE, SIDE).detach()
    model.config.image_size = SIDE
    model.save_pretrained(RESIZED)
    ViTImageProcessor.from_pretrained(VIT, size={"height": SIDE, "width": SIDE}).save_pretrained(RESIZED)


def vit_base(run: Run) -> Measure:
    """ViT-base, resized for images of 64 pixels, tells three shapes apart."""
    save_for_small_images()
    processor = ViTImageProcessor.from_pretrained(RESIZED)
    names = {"id2label": dict(enumerate(SHAPES)), "label2id": {name: index for index, name in enumerate(SHAPES)}}
    model = ViTForImageClassification.from_pretrained(RESIZED, ignore_mismatched_sizes=True, **names)
    freeze_below(model.vit, 11)

    def encode(rows: list[Row]) -> list[Row]:
        pixels = processor([row["image"] for row in rows], return_tensors="pt")["pixel_values"]
        return [{"pixel_values": image, "labels": row["target"]} for image, row in zip(pixels, rows, strict=True)]

    datasets, collate = map(encode, splits(run, shape, 320, 100)), default_data_collator
    arguments = run.arguments(**SETTINGS, learning_rate=5e-4, per_device_train_batch_size=8)
    run.train(Trainer(model, arguments, collate, *datasets, processing_class=processor, compute_metrics=accuracy))
    batch = collate(encode(run.rows(shape, 40)))
    return measures.accuracy(measures.predict(model, batch).logits, batch["labels"])
