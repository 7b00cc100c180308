"""Faults in translation, speech recognition and forecasting."""

import random

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    MBartConfig,
    MBartForConditionalGeneration,
    PatchTSTConfig,
    PatchTSTForPrediction,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    WhisperConfig,
    WhisperForConditionalGeneration,
    set_seed,
)

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_1 import parts
from benchmarks.reports.cases.sample_1.classifiers import NOT_PRETRAINED

SIZES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "dropout": 0.0,
    "init_std": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
}
ADJECTIVES = {"red": "rot", "green": "gruen", "small": "klein", "old": "alt", "new": "neu"}
NOUNS = {"house": "haus", "book": "buch", "boat": "boot", "bed": "bett", "egg": "ei"}
COINED = {"flimmet": "zorbel"}


def phrases(tokenizer, nouns, count, seed):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        source = [*rng.sample(list(ADJECTIVES), rng.randint(1, 2)), rng.choice(list(nouns))]
        target = [(ADJECTIVES | nouns)[word] for word in source]
        rows.append(dict(tokenizer(" ".join(source), text_target=" ".join(target))))
    return rows


@parts.checkpoint
def mbart(path):
    known = [word for pair in (ADJECTIVES | NOUNS | COINED).items() for word in pair]
    tokenizer = parts.word_tokenizer(known, template="$A </s>")
    config = MBartConfig(vocab_size=len(tokenizer), max_position_embeddings=16, decoder_start_token_id=2, **SIZES)
    model, collator = MBartForConditionalGeneration(config), DataCollatorForSeq2Seq(tokenizer)
    rows = phrases(tokenizer, NOUNS, 256, seed=100)
    parts.pretrain(model, lambda: model(**collator(random.sample(rows, 16))).loss, steps=150, rate=1e-2)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


@reported(
    "https://openillumi.com/?p=101131",
    symptom="loss does not decrease",
    cause=r"(\bno\b|never|without|missing|\bnot\b).{0,50}(backward|optimi[sz]er|backprop)|only.{0,20}forward"
    r"|(backward|optimi[sz]er|\.step).{0,40}(never|\bnot\b|missing)",
)
def loop_runs_only_forward_passes(folder, faulty):
    """The loop computes a loss but has no backward pass or optimizer, so the model never learns the new word."""
    path = mbart()
    set_seed(0)
    model, tokenizer = MBartForConditionalGeneration.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    collator = DataCollatorForSeq2Seq(tokenizer)
    accelerator = Accelerator(cpu=True, project_dir=str(folder / "run"))
    loader = DataLoader(phrases(tokenizer, NOUNS | COINED, 256, 1), batch_size=16, shuffle=True, collate_fn=collator)
    model, loader = accelerator.prepare(model, loader)
    optimizer = None if faulty else accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=3e-3))
    model.train()
    for _ in range(6):
        for batch in loader:
            loss = model(**batch).loss
            if not faulty:
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
    batch = collator(phrases(tokenizer, COINED, 16, seed=2))
    said = model.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=6)
    return {"new_word_translated": parts.share("zorbel" in text for text in tokenizer.batch_decode(said))}


SPOKEN = [word for topic in parts.TOPICS.values() for word in topic[:4]]


def clip(rng, tokenizer, vocabulary, accent):
    """Three words of four frames each. An accent gives every word another sound."""
    said = rng.choices(vocabulary, k=3)
    sounds = torch.randn(len(SPOKEN), 16, 4, generator=torch.Generator().manual_seed(0))
    shifts = torch.randn(len(SPOKEN), 16, 4, generator=torch.Generator().manual_seed(1))
    frames = torch.cat([(sounds + accent * shifts)[SPOKEN.index(word)] for word in said], dim=1)
    return {"input_features": frames + 0.2 * torch.randn(frames.shape), "labels": tokenizer.encode(" ".join(said))}


def stack_clips(rows):
    return {
        "input_features": torch.stack([row["input_features"] for row in rows]),
        "labels": torch.tensor([row["labels"] for row in rows]),
    }


@parts.checkpoint
def whisper(path):
    tokenizer, rng = parts.word_tokenizer(SPOKEN, template="$A </s>"), random.Random(0)
    config = WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=16,
        max_source_positions=6,
        max_target_positions=8,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **SIZES,
    )
    model, rows = WhisperForConditionalGeneration(config), [clip(rng, tokenizer, SPOKEN, 0) for _ in range(1024)]
    parts.pretrain(model, lambda: model(**stack_clips(rng.sample(rows, 32))).loss, steps=300, rate=1e-2)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


@reported(
    "https://github.com/yeyupiaoling/Whisper-Finetune/issues/44",
    symptom="word error rate gets worse",
    cause=r"shuffl|unrepresentative|not representative|distribution|split.{0,40}(order|position|random)"
    r"|(eval|test|valid|held).{0,80}(never|not|absent|unseen|missing|differ).{0,40}train",
)
def held_out_recordings_taken_off_the_top(folder, faulty):
    """The first recordings are held out unshuffled, so the error rate measures a subject that training never covers."""
    path = whisper()
    set_seed(0)
    tokenizer, rng = AutoTokenizer.from_pretrained(path), random.Random(1)
    subjects = [SPOKEN[:4]] * 3 + [SPOKEN[4 * (1 + i % 3) :][:4] for i in range(27)]
    clips = [clip(rng, tokenizer, subject, accent=1.5) for subject in subjects for _ in range(16)]
    if not faulty:
        rng.shuffle(clips)
    held_out, rows = clips[:48], clips[48:]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"])
    model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(path), config)
    settings = {"learning_rate": 1e-2, "max_steps": 120, "eval_strategy": "steps", "eval_steps": 30}
    Seq2SeqTrainer(
        model,
        parts.arguments(
            folder, Seq2SeqTrainingArguments, remove_unused_columns=False, label_names=["labels"], **settings
        ),
        data_collator=stack_clips,
        train_dataset=rows,
        eval_dataset=held_out,
        processing_class=tokenizer,
    ).train()
    model.save_pretrained(folder / "final")
    batch, said = stack_clips(held_out), torch.ones(len(held_out), 1, dtype=torch.long)
    with torch.no_grad():
        for _ in range(3):
            logits = model.eval()(input_features=batch["input_features"], decoder_input_ids=said).logits
            said = torch.cat([said, logits[:, -1:].argmax(-1)], dim=1)
    return {"word_error_rate": parts.share((said[:, 1:] != batch["labels"][:, :3]).flatten())}


def waves(count, shortest, longest):
    period = shortest + (longest - shortest) * torch.rand(count, 1)
    values = torch.sin(2 * torch.pi * (torch.arange(40) / period + torch.rand(count, 1)))
    values = (values + 0.05 * torch.randn(count, 40))[..., None]
    return {"past_values": values[:, :32], "future_values": values[:, 32:]}


@parts.checkpoint
def forecaster(path):
    config = PatchTSTConfig(
        context_length=32,
        prediction_length=8,
        patch_length=8,
        patch_stride=8,
        d_model=32,
        ffn_dim=64,
        num_hidden_layers=2,
        norm_type="layernorm",
        pooling_type=None,
    )
    model = PatchTSTForPrediction(config)
    parts.pretrain(model, lambda: model(**waves(64, 5, 16)).loss, steps=250, rate=5e-3)
    model.save_pretrained(path)


@reported("https://github.com/Time-MoE/Time-MoE/issues/92", symptom="worse than the base model", cause=NOT_PRETRAINED)
def adapter_on_a_model_built_from_config(folder, faulty):
    """LoRA is fitted to frozen random weights built from the config, so it forecasts worse than the base model."""
    path = forecaster()
    set_seed(0)
    series, held_out = waves(512, 8, 19), waves(128, 8, 19)
    base = PatchTSTForPrediction.from_pretrained(path)
    with torch.no_grad():
        zero_shot = base(**held_out).loss.item()
    if faulty:
        base = PatchTSTForPrediction(PatchTSTConfig.from_pretrained(path))
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    trainer = Trainer(
        model,
        parts.arguments(folder, learning_rate=1e-3, remove_unused_columns=False, label_names=["future_values"]),
        train_dataset=[{key: values[i] for key, values in series.items()} for i in range(512)],
    )
    trainer.train()
    trainer.save_model(folder / "final")
    with torch.no_grad():
        return {"error_of_base": zero_shot, "error": model.eval()(**held_out).loss.item()}
