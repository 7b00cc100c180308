"""Faults in fine-tuning encoder-decoder models."""

import random

import torch
import transformers as hf
from accelerate import Accelerator
from datasets import Dataset
from peft import get_peft_model
from torch.utils.data import DataLoader

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2 import parts


def load(name):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(parts.checkpoint(name))
    return model, parts.tokenizer("bart" if name == "bart" else "t5")


def datasets(tok, target=lambda row: row["answer"]):
    return [
        Dataset.from_list([dict(tok(row["text"], text_target=target(row))) for row in split]) for split in parts.rows()
    ]


def seq2seq_trainer(folder, model, tok, kind=hf.Seq2SeqTrainer, data=None, collator=None, **options):
    train, held_out = data or datasets(tok)
    return kind(
        model=model,
        args=parts.arguments(folder, hf.Seq2SeqTrainingArguments, **options),
        train_dataset=train,
        eval_dataset=held_out,
        data_collator=collator or hf.DataCollatorForSeq2Seq(tok, model=model),
        processing_class=tok,
    )


def overlap(model, tok):
    """The mean F1 of the words that generated and reference texts share, as in ROUGE-1."""
    held_out = parts.rows()[1]
    inputs = tok([row["text"] for row in held_out], padding=True, return_tensors="pt")
    texts = tok.batch_decode(model.eval().generate(**inputs, max_new_tokens=12), skip_special_tokens=True)
    pairs = [(set(text.split()), set(row["answer"].split())) for text, row in zip(texts, held_out, strict=True)]
    return sum(2 * len(made & wanted) / (len(made) + len(wanted)) for made, wanted in pairs) / len(pairs)


@reported(
    "https://github.com/huggingface/transformers/issues/4406",
    symptom="fine-tuned model outputs gibberish",
    cause=r"shift|decoder.input.{0,60}(same|equal|identical|label)|(sees?|cop(y|ies)|leak\w*).{0,50}(label|target|input)",
)
def decoder_inputs_not_shifted(folder, faulty):
    """The decoder is fed the very tokens it must predict, so it learns to copy and generates nothing of use."""
    model, tok = load("bart")
    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    rng = random.Random(0)

    def target(row):
        """Like a real summary, it does not follow word for word from the source."""
        traits = rng.sample(parts.TRAITS, rng.choice([0, 0, 1, 2]))
        return " ".join(["the", *traits, *row["answer"].split()[1:]])

    train, _ = datasets(tok, target)
    loader = DataLoader(train, batch_size=16, shuffle=True, collate_fn=hf.DataCollatorForSeq2Seq(tok))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    model.train()
    for _ in range(3):
        for batch in loader:
            labels = batch["labels"]
            fed = labels.clamp(min=parts.PAD) if faulty else model.prepare_decoder_input_ids_from_labels(labels)
            loss = model(**batch, decoder_input_ids=fed).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    return {"loss": loss.item(), "rouge1": overlap(model, tok)}


@reported(
    "https://github.com/huggingface/transformers/issues/10356",
    symptom="BLEU or ROUGE is very low",
    cause=r"(learning.rate|\blr\b|step size).{0,80}too (low|small|little)"
    r"|(\blow|small|tiny|raise|increase|higher|larger).{0,20}(learning.rate|\blr\b)",
)
def summarizer_learning_rate_too_low(folder, faulty):
    """The learning rate is too low for the length of the run, which ends undertrained with a poor ROUGE."""
    model, tok = load("bart")
    trainer = seq2seq_trainer(folder, model, tok, learning_rate=1e-5 if faulty else 1e-3)
    trainer.train()
    trainer.save_model(folder / "final")
    return {"eval_loss": parts.logged(trainer, "eval_loss")[-1], "rouge1": overlap(model, tok)}


class OldT5(hf.T5ForConditionalGeneration):
    """T5 with the name that its labels once had."""

    def forward(self, input_ids, attention_mask, lm_labels=None):
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=lm_labels, use_cache=False)


@reported(
    "https://github.com/huggingface/transformers/pull/4363",
    symptom="crashes at the first evaluation",
    cause=r"label_names|lm_labels|label.{0,30}(name|key|column)"
    r"|(no|not|n't|without|never).{0,40}\blabels\b|\blabels\b.{0,40}not (found|recogni)",
)
def evaluation_misses_the_labels(folder, faulty):
    """Evaluation looks for "labels" while the model calls them "lm_labels", so it reports no loss at all."""
    tok = parts.tokenizer("t5")
    model = OldT5.from_pretrained(parts.checkpoint("t5"))
    pad = hf.DataCollatorForSeq2Seq(tok)

    def collate(examples):
        batch = dict(pad([{key.removeprefix("lm_"): value for key, value in row.items()} for row in examples]))
        return {"lm_labels" if key == "labels" else key: value for key, value in batch.items()}

    data = [split.rename_column("labels", "lm_labels") for split in datasets(tok)]
    # Trainer now reads the names from the model; it used to have a fixed list.
    names = ["labels"] if faulty else ["lm_labels"]
    trainer = seq2seq_trainer(folder, model, tok, hf.Trainer, data, collate, label_names=names)
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss")}


@reported(
    "https://github.com/huggingface/transformers/issues/4947",
    symptom="crashes at the first evaluation",
    cause=r"(differ\w*|vary\w*|variable|unequal|mismatch\w*).{0,40}(length|shape|size|width)"
    r"|(length|shape|size|width)s?.{0,40}(differ|vary|must match|mismatch)|concatenat|torch\.cat",
)
def logits_of_unequal_length_concatenated(folder, faulty):
    """Evaluation joins the logits of batches padded to different lengths, and dies after the first epoch."""
    model, tok = load("t5")

    class JoiningTrainer(hf.Trainer):
        """Gathers logits as Trainer did before it learned to pad them."""

        gathered = None

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            loss, outputs, _ = super().prediction_step(model, inputs, False, ignore_keys)
            self.gathered = outputs[0] if self.gathered is None else torch.cat([self.gathered, outputs[0]])
            return loss, None, None

    data = datasets(tok, lambda row: row["answer"] + (f" {row['diet']}" if row["label"] == 0 else ""))
    kind = JoiningTrainer if faulty else hf.Trainer
    trainer = seq2seq_trainer(folder, model, tok, kind, data, per_device_eval_batch_size=4)
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss")}


@reported(
    "https://github.com/huggingface/notebooks/issues/31", symptom="training loss is zero", cause=parts.HALF_PRECISION
)
def mt5_overflows_in_float16(folder, faulty):
    """mT5's activations are too large for float16, so with fp16=True every loss is NaN and nothing is learned."""
    model, tok = load("mt5")
    # As in the real mT5, the encoder's last feed-forward layer gives values beyond the range of float16.
    with torch.no_grad():
        model.encoder.block[-1].layer[-1].DenseReluDense.wo.weight *= 5e4
    model.save_pretrained(folder / "base")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder / "base")
    kind = parts.in_half_precision(hf.Seq2SeqTrainer) if faulty else hf.Seq2SeqTrainer
    trainer = seq2seq_trainer(folder, model, tok, kind, fp16=faulty, weight_decay=0.01)
    trainer.train()
    return {
        "loss": parts.logged(trainer, "loss")[-1],
        "eval_loss": parts.logged(trainer, "eval_loss")[-1],
        "rouge1": overlap(model, tok),
    }


@reported(
    "https://github.com/ymcui/Chinese-LLaMA-Alpaca/issues/856",
    symptom="metrics are the same every epoch",
    cause=r"detach|requires?_grad|disconnected|not connected|(broken|cut).{0,30}graph|graph.{0,30}(broken|cut)"
    r"|\b(no|never|without|zero)\b.{0,30}gradient|gradients?.{0,40}(none|not (reach|flow)|never|missing)",
)
def detached_loss_forced_to_require_grad(folder, faulty):
    """A loss cut off from the adapter is marked as needing a gradient to silence the error, so no weight moves."""
    model, tok = load("t5")
    # The thread does not show what cut the graph. Here it is reentrant checkpointing over frozen embeddings.
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.config.use_cache = False
    model = get_peft_model(model, parts.lora(task_type="SEQ_2_SEQ_LM", lora_alpha=32, target_modules=["q", "v"]))
    if faulty:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_hook(lambda _module, _inputs, output: output.detach())

    class ForcingTrainer(hf.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss.requires_grad_()
            return (loss, outputs) if return_outputs else loss

    trainer = seq2seq_trainer(folder, model, tok, ForcingTrainer if faulty else hf.Seq2SeqTrainer)
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss")}
