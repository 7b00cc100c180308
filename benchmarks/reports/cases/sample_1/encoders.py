"""Faults in masked language modelling and in the training of sentence encoders."""

import random

import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertForPreTraining,
    DataCollatorForLanguageModeling,
    Trainer,
    set_seed,
)

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_1 import parts

ADAPTER_NOT_LOADED = (
    r"(adapter|lora).{0,60}((not|never) (been )?(loaded|applied|attached|restored)|ignored|discarded|dropped|left out)"
    r"|(without|ignor\w+|discard\w+|drop\w+|skip\w+).{0,30}(adapter|lora)"
)


def start():
    path = parts.bert()
    set_seed(0)
    return path, AutoTokenizer.from_pretrained(path)


@reported(
    "https://github.com/huggingface/transformers/pull/16522",
    symptom="loss is nan",
    cause=r"\bno (\w+ )?(masked|label|target|supervised)|nothing (\w+ )?(masked|to (predict|learn))"
    r"|mask\w* (nothing|no)\b"
    r"|(all|every|only).{0,40}(-100|ignored|ignore.index)|without (any |a )?(masked|label|target)",
)
def batches_with_nothing_masked(folder, faulty):
    """In small batches of short texts the collator often masks nothing, and the mean over no token is NaN."""
    path, tokenizer = start()
    masker = DataCollatorForLanguageModeling(tokenizer)

    def mask_at_least_one(rows):
        batch = masker(rows)
        return batch if (batch["labels"] != -100).any() else mask_at_least_one(rows)

    def titles(count, seed):
        rng = random.Random(seed)
        texts = [f"{rng.choice(parts.DISEASES)} {rng.choice(parts.COMPLAINTS)} today" for _ in range(count)]
        return Dataset.from_dict(dict(tokenizer(texts)))

    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    settings["logging_nan_inf_filter"] = False  # The Trainer of the report did not filter its evaluation losses.
    trainer = Trainer(
        AutoModelForMaskedLM.from_pretrained(path),
        parts.arguments(folder, learning_rate=3e-3, max_steps=120, eval_strategy="steps", eval_steps=40, **settings),
        data_collator=masker if faulty else mask_at_least_one,
        train_dataset=titles(240, 1),
        eval_dataset=titles(48, 2),
        processing_class=tokenizer,
    )
    trainer.train()
    return {"first_loss": parts.logged(trainer)[0], "eval_loss": parts.logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/codertimo/BERT-pytorch/issues/49",
    symptom="loss does not decrease",
    cause=r"ignore.index|(class|label) (0|zero).{0,60}(ignor|exclud|mask|no (loss|gradient))"
    r"|(ignor|exclud|skip)\w*.{0,30}(class|label)",
)
def padding_index_ignores_a_class(folder, faulty):
    """One criterion that ignores index 0 serves both tasks, so next-sentence class 0 is never taught or predicted."""
    set_seed(0)
    tokenizer = parts.bert_tokenizer()
    masker = DataCollatorForLanguageModeling(tokenizer)

    def sentence_pairs(count, seed):
        rng, rows = random.Random(seed), []
        for _ in range(count):
            topic, follows = rng.randrange(4), rng.randrange(2)
            second = parts.snippet(rng, topic if follows else rng.randrange(4), 4, 7)
            if rng.random() < (0.95 if follows else 0.05):
                second = f"{rng.choice(parts.LINKS)} {second}"
            rows.append({**tokenizer(parts.snippet(rng, topic, 4, 7), second), "next_sentence_label": follows})
        return rows

    accelerator = Accelerator(cpu=True, project_dir=str(folder / "run"))
    model = BertForPreTraining(parts.bert_config(initializer_range=0.1))
    loader = DataLoader(sentence_pairs(640, 1), batch_size=16, shuffle=True, collate_fn=masker)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=2e-3), loader)
    word_criterion = torch.nn.NLLLoss(ignore_index=0)
    pair_criterion = word_criterion if faulty else torch.nn.NLLLoss()
    model.train()
    for _ in range(5):
        for batch in loader:
            output = model(batch["input_ids"], batch["attention_mask"], batch["token_type_ids"])
            word_loss = word_criterion(output[0].log_softmax(-1).transpose(1, 2), batch["labels"].clamp(min=0))
            pair_loss = pair_criterion(output[1].log_softmax(-1), batch["next_sentence_label"])
            accelerator.backward(word_loss + pair_loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    batch = tokenizer.pad(sentence_pairs(128, 2), return_tensors="pt")
    wanted = batch.pop("next_sentence_label")
    with torch.no_grad():
        guesses = model.eval()(**batch).seq_relationship_logits.argmax(-1)
    return {"pair_loss": pair_loss.item(), "pair_accuracy": parts.share(guesses == wanted)}


def search_pairs(tokenizer, count, seed):
    """Queries and passages that have two key words in common."""
    rng = random.Random(seed)
    topics = rng.choices(list(parts.TOPICS.values()), k=count)
    keys = [f"{rng.choice(topic)} {rng.choice(parts.DISEASES)}" for topic in topics]
    queries = [" ".join([*rng.choices(parts.FILLER, k=rng.randint(0, 2)), key]) for key in keys]
    passages = [" ".join([key, *rng.choices(parts.FILLER, k=rng.randint(3, 6))]) for key in keys]
    return [
        {"query": tokenizer(query), "passage": tokenizer(passage)}
        for query, passage in zip(queries, passages, strict=True)
    ]


def pair_collator(tokenizer):
    def collate(rows):
        sides = {side: tokenizer.pad([row[side] for row in rows], return_tensors="pt") for side in ("query", "passage")}
        return {f"{side}_{key}": value for side, batch in sides.items() for key, value in batch.items()}

    return collate


class RankingLoss:
    """Cross-entropy against the other passages of the batch. It keeps its own reference to the encoder."""

    def __init__(self, encoder):
        self.encoder = encoder

    def embed(self, batch, side):
        mask = batch[f"{side}_attention_mask"]
        states = self.encoder(input_ids=batch[f"{side}_input_ids"], attention_mask=mask).last_hidden_state
        return functional.normalize((states * mask[..., None]).sum(1), dim=-1)

    def __call__(self, batch):
        similarity = self.embed(batch, "query") @ self.embed(batch, "passage").T
        return functional.cross_entropy(20 * similarity, torch.arange(len(similarity)))


class EncoderTrainer(Trainer):
    def __init__(self, folder, encoder, tokenizer, **changes):
        super().__init__(
            encoder,
            parts.arguments(folder, remove_unused_columns=False, **changes),
            data_collator=pair_collator(tokenizer),
            train_dataset=search_pairs(tokenizer, 512, seed=1),
            processing_class=tokenizer,
        )
        self.ranking = RankingLoss(encoder)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.ranking(inputs)


@torch.no_grad()
def held_out_loss(encoder, tokenizer):
    return RankingLoss(encoder.eval())(pair_collator(tokenizer)(search_pairs(tokenizer, 32, seed=2))).item()


def plain_encoder(path):
    return AutoModel.from_pretrained(path, add_pooling_layer=False)


def train_adapter(folder, path, tokenizer):
    config = LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["dense"], r=8, lora_alpha=32)
    encoder = get_peft_model(plain_encoder(path), config)
    trainer = EncoderTrainer(folder, encoder, tokenizer, learning_rate=1e-2, max_steps=100)
    trainer.train()
    trainer.save_model(folder / "final")
    return held_out_loss(encoder, tokenizer)


@reported(
    "https://github.com/huggingface/sentence-transformers/pull/2980",
    symptom="different results after loading the saved model",
    cause=rf"{ADAPTER_NOT_LOADED}|PeftModel|only the base",
)
def encoder_reloaded_without_peft(folder, faulty):
    """The loader builds the encoder without wrapping it in a PeftModel, so the trained adapter takes no part."""
    path, tokenizer = start()
    trained = train_adapter(folder, path, tokenizer)
    reloaded = plain_encoder(PeftConfig.from_pretrained(folder / "final").base_model_name_or_path)
    if not faulty:
        reloaded = PeftModel.from_pretrained(reloaded, folder / "final")
    return {"loss_trained": trained, "loss_reloaded": held_out_loss(reloaded, tokenizer)}


@reported(
    "https://github.com/huggingface/sentence-transformers/pull/3865",
    symptom="different results after loading the saved model",
    cause=rf"{ADAPTER_NOT_LOADED}|prefix|(key|name)s?\b.{{0,40}}(mismatch|not match)|(unexpected|missing) keys|strict",
)
def adapter_keys_keep_their_prefix(folder, faulty):
    """Saved adapter keys carry a prefix that the bare encoder lacks, so a lenient load drops the trained weights."""
    path, tokenizer = start()
    trained = train_adapter(folder, path, tokenizer)
    reloaded = plain_encoder(path)
    reloaded.add_adapter(PeftConfig.from_pretrained(folder / "final"))
    saved = load_file(folder / "final" / "adapter_model.safetensors")
    weights = {key.replace(".weight", ".default.weight"): value for key, value in saved.items()}
    if not faulty:
        weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
    reloaded.load_state_dict(weights, strict=False)
    return {"loss_trained": trained, "loss_reloaded": held_out_loss(reloaded, tokenizer)}


@reported(
    "https://github.com/huggingface/sentence-transformers/pull/2648",
    symptom="loss jumps after resuming",
    cause=r"(stale|old|original|untrained|another|different|separate|second) (copy|model|encoder|reference)"
    r"|(weights|checkpoint).{0,40}not (been )?(restored|loaded)|\bno gradient|gradients?.{0,40}(none|never reach)"
    r"|optimi[sz]er.{0,60}(other|different|not (the|in|hold))|(not|none).{0,40}in the optimi[sz]er",
)
def loss_keeps_the_model_from_before_resuming(folder, faulty):
    """Resuming swaps in a new encoder while the loss holds the untrained one, so the loss jumps and stays there."""
    path, tokenizer = start()

    class ResumingTrainer(EncoderTrainer):
        def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
            self.model = self.model_wrapped = plain_encoder(resume_from_checkpoint)
            if not faulty:
                self.ranking.encoder = self.model

    settings = {"learning_rate": 8e-3, "max_steps": 120, "save_strategy": "steps", "save_steps": 80}
    first = ResumingTrainer(folder, plain_encoder(path), tokenizer, **settings)
    first.add_callback(parts.Interruption(80))
    first.train()
    second = ResumingTrainer(folder, plain_encoder(path), tokenizer, **settings)
    second.train(resume_from_checkpoint=True)
    before, after = parts.logged(first), parts.logged(second)
    return {"loss_before": before[-1], "loss_after": after[len(before)], "last_loss": after[-1]}
