"""What the cases of this sample need beyond the parts of the second sample."""

import functools
import random
import types

import torch
import transformers as hf
from accelerate import Accelerator
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.reports.cases.sample_2.parts import (
    BOS,
    COLOURS,
    IDS,
    IMAGE,
    MASK,
    PAD,
    SIZE,
    UNK,
    _pretraining_row,
    llama,
    pretrain,
    tokenizer,
    without_padding,
)

UNDERTRAINED = (
    r"under.?train|under.?fit|(too few|not enough|more|only \S+( of an?| of the)?) (training |optimizer )?(epoch|step)"
    r"|(train\w*|run) (for )?longer|(stopp?\w*|end\w*|cut\w*|interrupt\w*) (too )?(early|short|before|prematurely)"
    r"|(not|n't) (yet )?converge|still (falling|decreasing|improving|dropping)|too short"
)
NO_WEIGHTS = (
    r"from_config|from scratch|random(ly)?.{0,20}(weight|initiali)|weights.{0,40}(random|untrained)"
    r"|(pre.?trained|checkpoint|weights).{0,60}(not|never|n't) (been )?loaded|(not|never|n't) (been )?pre.?trained"
)
SHORT_GENERATION_LIMIT = (
    r"max_length|max_new_tokens|generation_max_length"
    r"|(generat|decod|output)\w*.{0,40}(limit|\bcap(ped|s)?\b|budget|maximum length)"
    r"|(length|token) (limit|cap|budget)"
)


def seeded(build):
    """Cache a pretrained folder, and seed afterwards so that a run is the same whether or not it was cached."""
    cached = functools.cache(build)

    @functools.wraps(build)
    def checkpoint(*args):
        hf.set_seed(0)
        path = cached(*args)
        hf.set_seed(0)
        return path

    return checkpoint


@seeded
def masked_checkpoint(name):
    """A BERT, Longformer or XLNet that fills in hidden words."""
    tok = tokenizer("encoder")

    def batch(rng):
        picked = [_pretraining_row(rng) for _ in range(16)]
        inputs = tok([f"{row['text']} . {row['answer']}" for row in picked], padding=True, return_tensors="pt")
        ids = inputs["input_ids"]
        hidden = (torch.rand(ids.shape) < 0.25) & (ids > IMAGE)
        return {**inputs, "input_ids": ids.masked_fill(hidden, MASK), "labels": ids.masked_fill(~hidden, -100)}

    if name == "xlnet":
        config = hf.XLNetConfig(**IDS, d_model=48, d_inner=96, n_layer=2, n_head=4, initializer_range=0.08)
        return pretrain("masked-xlnet", hf.XLNetLMHeadModel(config), batch, 60, 2e-3)
    if name == "longformer":
        sizes = SIZE | {"num_hidden_layers": 1, "attention_window": 8, "max_position_embeddings": 130}
        config = hf.LongformerConfig(**IDS, **sizes, initializer_range=0.08)
        return pretrain("masked-longformer", hf.LongformerForMaskedLM(config), batch, 40, 2e-3)
    config = hf.BertConfig(**IDS, **SIZE, max_position_embeddings=130)
    return pretrain("masked-bert", hf.BertForMaskedLM(config), batch, 200, 3e-3)


def base_with_chat_tokens(path):
    """Save a Llama whose spare and chat tokens never came up in pretraining, so that they share one row."""
    model, tok = llama(), tokenizer()
    known = len(tok)
    tok.add_tokens([*(f"<|spare_{i}|>" for i in range(14)), "<|im_start|>", "<|im_end|>"], special_tokens=True)
    model.resize_token_embeddings(len(tok), mean_resizing=False)
    with torch.no_grad():
        inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        inputs[known:] = inputs[UNK]
        outputs[known:] = outputs[UNK]
    model.save_pretrained(path)
    tok.save_pretrained(path)
    return path


def accelerator_for(folder):
    return Accelerator(cpu=True, project_dir=folder / "run")


def loader(examples, collate=None, shuffle=False, size=16):
    return DataLoader(examples, batch_size=size, shuffle=shuffle, collate_fn=collate)


def update(accelerator, loss, model, optimizer, schedule=None):
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if schedule:
        schedule.step()
    optimizer.zero_grad()


def squares(count, seed, noise=0.3):
    """Noisy 16 by 16 pictures of one coloured square each, with its colour, its box and a map of where it lies."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    examples = []
    for _ in range(count):
        colour, top, left = rng.randrange(3), rng.randrange(12), rng.randrange(12)
        where = torch.zeros(1, 16, 16)
        where[:, top : top + 5, left : left + 5] = 1
        pixels = noise * torch.randn(3, 16, 16, generator=generator)
        pixels[colour] += where[0]
        box = torch.tensor([left, top, left + 5, top + 5]) / 16
        examples.append({"pixel_values": pixels, "labels": colour, "box": box, "map": where})
    return examples


@seeded
def resnet_checkpoint():
    examples = squares(512, seed=100)

    def batch(rng):
        picked = torch.utils.data.default_collate(rng.sample(examples, 16))
        return {key: picked[key] for key in ("pixel_values", "labels")}

    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[24], depths=[1], layer_type="basic", num_labels=3)
    return pretrain("resnet", hf.ResNetForImageClassification(config), batch, 60)


def strip(rng, noise):
    """A picture of three coloured tiles in a row, and the words that it spells."""
    colours = [rng.randrange(3) for _ in range(3)]
    pixels = noise * torch.randn(3, 4, 12)
    for place, colour in enumerate(colours):
        pixels[colour, :, 4 * place : 4 * place + 4] += 1
    return pixels, " ".join(COLOURS[colour] for colour in colours)


@seeded
def reader_checkpoint():
    """A ViT encoder and a BERT decoder that read strips of tiles."""
    tok = tokenizer("t5")

    def batch(rng):
        pixels, texts = zip(*(strip(rng, 0.1) for _ in range(16)), strict=True)
        labels = without_padding(tok(list(texts), return_tensors="pt")["input_ids"])
        return {"pixel_values": torch.stack(pixels), "labels": labels}

    sizes = SIZE | {"num_hidden_layers": 1, "initializer_range": 0.15}
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**sizes, image_size=(4, 12), patch_size=4),
        hf.BertConfig(**IDS, **sizes, max_position_embeddings=32),
    )
    config.decoder_start_token_id, config.pad_token_id = BOS, PAD
    model = hf.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=BOS, pad_token_id=PAD, eos_token_id=tok.eos_token_id)
    return pretrain("reader", model, batch, 250, 5e-3)


class Voice(nn.Module, PyTorchModelHubMixin):
    """Gives each spectrogram frame a Gaussian, from the last frame, the phoneme and the speaker."""

    def __init__(self, width=64):
        super().__init__()
        self.phonemes, self.speakers = nn.Embedding(12, 16), nn.Embedding(32, 8)
        self.recurrence, self.frame = nn.LSTM(32, width, batch_first=True), nn.Linear(width, 16)

    def forward(self, phonemes, speaker, frames):
        before = nn.functional.pad(frames, (0, 0, 1, -1))
        voice = self.speakers(speaker)[:, None].expand(-1, frames.shape[1], -1)
        states, _ = self.recurrence(torch.cat([before, self.phonemes(phonemes), voice], -1))
        mean, log_scale = self.frame(states).chunk(2, -1)
        loss = -torch.distributions.Normal(mean, log_scale.exp()).log_prob(frames).mean()
        return types.SimpleNamespace(loss=loss)


def utterances(count, speaker, slot, seed):
    fixed, generator = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    sounds, timbres = torch.randn(12, 8, generator=fixed), 0.3 * torch.randn(33, 8, generator=fixed)
    phonemes = torch.randint(12, (count, 16), generator=generator)
    frames = sounds[phonemes] + timbres[speaker] + 0.5 * torch.randn(count, 16, 8, generator=generator)
    return [{"phonemes": p, "speaker": slot, "frames": f} for p, f in zip(phonemes, frames, strict=True)]


@seeded
def voice_checkpoint():
    examples = [one for speaker in range(32) for one in utterances(60, speaker, speaker, seed=100 + speaker)]
    return pretrain("voice", Voice(), lambda rng: torch.utils.data.default_collate(rng.sample(examples, 32)), 400, 1e-2)
