"""Faults in training models that take or make images."""

import functools
import random

import torch
import transformers as hf
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers.utils import find_labels

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2 import parts


def squares(count, seed):
    """Noisy pictures of one coloured square each, with the masks and colours of the squares."""
    generator = torch.Generator().manual_seed(seed)
    pictures = 0.5 * torch.rand(count, 3, 16, 16, generator=generator)
    masks = torch.zeros(count, 16, 16, dtype=torch.long)
    colours = torch.randint(3, (count,), generator=generator)
    for i, (top, left) in enumerate(torch.randint(8, (count, 2), generator=generator)):
        pictures[i, colours[i], top : top + 9, left : left + 9] += 0.5
        masks[i, top : top + 9, left : left + 9] = 1
    return pictures, masks, colours


def llava_processor():
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    return hf.LlavaProcessor(
        images, parts.tokenizer(), patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )


def conversations(count, seed, answer):
    pictures, _, colours = squares(count, seed)
    rng = random.Random(seed)
    return [
        {
            "image": Image.fromarray((255 * picture).byte().permute(1, 2, 0).numpy()),
            "prompt": f"<image> question : {rng.choice(parts.NAMES)} {rng.choice(parts.OPENERS)} the square ? answer :",
            "answer": answer.format(parts.COLOURS[colour]),
        }
        for picture, colour in zip(pictures, colours, strict=True)
    ]


def collate_conversations(processor, limit, rows):
    texts = [f"{row['prompt']} {row['answer']} </s>" for row in rows]
    batch = processor(images=[row["image"] for row in rows], text=texts, padding=True, return_tensors="pt")
    ids = batch["input_ids"]
    cue = (ids == parts.VOCAB["answer"]).int().argmax(1, keepdim=True) + 1
    batch["labels"] = parts.without_padding(ids).masked_fill(torch.arange(ids.shape[1]) <= cue, -100)
    return {key: value if key == "pixel_values" else value[:, :limit] for key, value in batch.items()}


@functools.cache
def pretrained_llava():
    collate = functools.partial(collate_conversations, llava_processor(), 64)
    rows = conversations(128, 0, "it is {} .") + conversations(128, 3, "the shape is {} in colour .")
    hf.set_seed(0)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**parts.SIZE | {"num_hidden_layers": 1}, image_size=16, patch_size=4),
        text_config=hf.LlamaConfig(**parts.IDS, **parts.SIZE),
        image_token_index=parts.IMAGE,
        vision_feature_layer=-1,
        image_seq_length=16,
    )
    return parts.pretrain(
        "llava", hf.LlavaForConditionalGeneration(config), lambda rng: collate(rng.sample(rows, 8)), 80
    )


def tune_llava(folder, limit, **options):
    processor = llava_processor()
    model = hf.LlavaForConditionalGeneration.from_pretrained(pretrained_llava())
    hf.set_seed(0)
    model = get_peft_model(model, parts.lora(target_modules=r".*language_model.*_proj"))
    answer = "the colour is {} ."
    trainer = hf.Trainer(
        model=model,
        args=parts.arguments(folder, remove_unused_columns=False, per_device_train_batch_size=8, **options),
        train_dataset=conversations(200, 1, answer),
        eval_dataset=conversations(32, 2, answer),
        data_collator=functools.partial(collate_conversations, processor, limit),
        processing_class=processor,
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return {"losses": parts.logged(trainer, "loss"), "eval_loss": parts.logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/zjysteven/lmms-finetune/issues/45",
    symptom="training loss is zero",
    cause=r"truncat|max\w*.len|cut off|(all|every).{0,40}(-100|masked|ignored)"
    r"|\bno\b.{0,30}(label|supervised|target|token to learn)",
)
def image_tokens_push_the_answer_past_the_limit(folder, faulty):
    """The image and the question fill the maximum length, so every answer is cut off and no label is left."""
    return tune_llava(folder, 24 if faulty else 64, learning_rate=4e-3)


@reported(
    "https://github.com/haotian-liu/LLaVA/issues/1301",
    symptom="loss increases during training",
    cause=parts.TOO_HIGH_RATE,
)
def adapter_learning_rate_too_high(folder, faulty):
    """The LoRA learning rate is too high, so the loss falls during warm-up and then jumps."""
    return tune_llava(folder, 64, learning_rate=0.2 if faulty else 5e-3, warmup_steps=20, lr_scheduler_type="cosine")


@functools.cache
def pretrained_vit():
    pictures, _, colours = squares(256, 0)

    def batch(rng):
        picked = rng.sample(range(len(pictures)), 16)
        return {"pixel_values": pictures[picked], "labels": (colours[picked] + 1) % 3}

    hf.set_seed(0)
    config = hf.ViTConfig(**parts.SIZE, image_size=16, patch_size=4, num_labels=3)
    return parts.pretrain("vit", hf.ViTForImageClassification(config), batch, 50, 2e-3)


@reported(
    "https://github.com/huggingface/transformers/issues/33420",
    symptom="metrics are the same every epoch",
    cause=r"label_names|label.{0,30}(name|key|column)"
    r"|(\bno|not|n't|without|never)\b.{0,40}\blabels\b|\blabels\b.{0,40}not (found|recogni)",
)
def label_names_hidden_by_the_adapter(folder, faulty):
    """The adapter's wrapper hides the name of the labels, so there is no eval_loss and the first checkpoint dies."""
    base = hf.ViTForImageClassification.from_pretrained(pretrained_vit())
    hf.set_seed(0)
    model = get_peft_model(base, parts.lora(task_type=None, modules_to_save=["classifier"]))

    def examples(count, seed):
        pictures, _, colours = squares(count, seed)
        return [{"pixel_values": picture, "labels": colour} for picture, colour in zip(pictures, colours, strict=True)]

    # Trainer now looks through the wrapper; it used to read the wrapper's own signature.
    names = find_labels(type(model if faulty else base))
    trainer = hf.Trainer(
        model=model,
        args=parts.arguments(
            folder, label_names=names, save_strategy="epoch", load_best_model_at_end=True, remove_unused_columns=False
        ),
        train_dataset=examples(480, 1),
        eval_dataset=examples(48, 2),
        data_collator=hf.default_data_collator,
        processing_class=hf.ViTImageProcessorPil(size={"height": 16, "width": 16}, do_normalize=False),
    )
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss")}


def segmentation_loaders(count):
    train, held_out = (TensorDataset(*squares(size, seed)[:2]) for size, seed in ((count, 0), (32, 1)))
    return DataLoader(train, 8, shuffle=True), DataLoader(held_out, 16)


def segmentation_step(accelerator, model, optimizer, pictures, masks):
    loss = functional.cross_entropy(model(pictures), masks)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def validate(model, loader):
    model.eval()
    return sum(functional.cross_entropy(model(pictures), masks).item() for pictures, masks in loader) / len(loader)


@reported(
    "https://github.com/wkentaro/pytorch-fcn/issues/57",
    symptom="loss increases during training",
    cause=r"eval(uation)?.mode|\.eval\(\)|\.train\(\)|train(ing)?.mode|dropout.{0,30}(off|disabled|inactive)",
)
def left_in_eval_mode_after_validation(folder, faulty):
    """Validation leaves the model in eval mode, so dropout is off until the next epoch, where the loss jumps."""
    hf.set_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Dropout2d()),
        *(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Dropout2d()),
        *(nn.Conv2d(16, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
    )
    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *segmentation_loaders(320))
    losses, without_dropout = [], 0
    for _ in range(4):
        model.train()
        for pictures, masks in train:
            without_dropout += not model.training
            losses.append(segmentation_step(accelerator, model, optimizer, pictures, masks))
            if len(losses) % 25 == 0:
                validate(model, held_out)
                if not faulty:
                    model.train()
    score = validate(model, held_out)
    accelerator.end_training()
    jump = sum(losses[120:125]) / sum(losses[115:120])
    return {"steps_without_dropout": without_dropout, "jump_at_last_epoch": jump, "eval_loss": score}


class Ladder(nn.Module):
    """Two small U-shaped stages in a row."""

    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 10, 3, padding=1), nn.Conv2d(10, 2, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv2d(10, 20, 3, 2, 1), nn.ReLU(), nn.Conv2d(20, 20, 3, padding=1), nn.ReLU()),
                nn.ConvTranspose2d(20, 10, 2, 2),
            )
            for _ in range(2)
        )

    def forward(self, pictures):
        states = self.enter(pictures).relu()
        for stage in self.stages:
            states = (states + stage(states)).relu()
        return self.leave(states)


@reported(
    "https://github.com/juntang-zhuang/LadderNet/issues/1",
    symptom="loss increases during training",
    cause=parts.TOO_HIGH_RATE,
)
def segmenter_learning_rate_too_high(folder, faulty):
    """The script has a far higher learning rate than its author used, and the loss explodes."""
    hf.set_seed(0)
    model = Ladder()
    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.Adam(model.parameters(), 0.1 if faulty else 1e-3)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *segmentation_loaders(160))
    losses = []
    for _ in range(5):
        model.train()
        losses += [segmentation_step(accelerator, model, optimizer, *batch) for batch in train]
        score = validate(model, held_out)
    accelerator.end_training()
    return {"highest_loss": max(losses), "eval_loss": score}


class Denoiser(nn.Module):
    """Predicts the noise in a picture from the picture and the noise level."""

    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(4, 24, 4, 2, 1), nn.ConvTranspose2d(24, 3, 4, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(24, 24, 3, padding=1), nn.SiLU(), nn.Conv2d(24, 24, 1)) for _ in range(3)
        )

    def forward(self, noisy, level):
        states = self.enter(torch.cat([noisy, level.expand(-1, 1, 16, 16)], 1))
        for block in self.blocks:
            states = states + block(states)
        return noisy + self.leave(states)


def denoising_loss(model, pictures):
    level = 0.2 + 0.75 * torch.rand(len(pictures), 1, 1, 1)
    noise = torch.randn_like(pictures)
    return functional.mse_loss(model((1 - level**2).sqrt() * (4 * pictures - 2) + level * noise, level), noise)


@functools.cache
def pretrained_denoiser():
    hf.set_seed(0)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for pictures in squares(1200, 0)[0].split(8):
        denoising_loss(model, pictures).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@reported(
    "https://github.com/cloneofsimo/lora/issues/240",
    symptom="merged model is worse",
    cause=r"(scal(e|ing)|alpha).{0,60}(too (high|large|big)|excessive|\b8\b)|(high|large|lower|reduce).{0,20}"
    r"(scal(e|ing)|alpha)|updates?.{0,30}too (large|big)|" + parts.TOO_HIGH_RATE,
)
def adapter_scale_too_large(folder, faulty):
    """A LoRA scale of 8 makes each update far too large, which ruins the denoiser that it is merged into."""
    weights = pretrained_denoiser()
    hf.set_seed(0)
    model = Denoiser()
    model.load_state_dict(weights)
    config = LoraConfig(r=16, lora_alpha=16 * (8 if faulty else 1), target_modules=r"blocks\.\d\.[02]")
    model = get_peft_model(model, config)
    pictures, held_out = (1 - squares(size, seed)[0] for size, seed in ((160, 1), (64, 2)))

    @torch.no_grad()
    def score(model):
        torch.manual_seed(1)
        return denoising_loss(model.eval(), held_out).item()

    before = score(model)
    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(pictures, 8, shuffle=True))
    model.train()
    for _ in range(4):
        for batch in loader:
            accelerator.backward(denoising_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    merged = accelerator.unwrap_model(model).merge_and_unload()
    (folder / "final").mkdir()
    torch.save(merged.state_dict(), folder / "final" / "model.ckpt")
    accelerator.end_training()
    return {"base_loss": before, "merged_loss": score(merged)}
