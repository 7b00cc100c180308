"""Faults in the fine-tuning of encoder-decoder models."""

import random

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2.parts import arguments, checkpoint, logged, rows, tokenizer
from benchmarks.reports.cases.sample_3.parts import SHORT_GENERATION_LIMIT, reader_checkpoint, strip

CLOSING = "it is wild and shy ana has just read about what colour : red ? ben would like to hear more briefly"


def long_target(row):
    return f"{row['answer']} {CLOSING}"


def t5_trainer(folder, tok, target, held_out, kind=hf.Trainer, compute_metrics=None, **options):
    def encode(split):
        return Dataset.from_list([dict(tok(row["text"], text_target=target(row))) for row in split])

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint("t5"))
    settings = hf.Seq2SeqTrainingArguments if kind is hf.Seq2SeqTrainer else hf.TrainingArguments
    return kind(
        model=model,
        args=arguments(folder, settings, learning_rate=1e-2, num_train_epochs=3, **options),
        train_dataset=encode(rows()[0]),
        eval_dataset=encode(held_out),
        data_collator=hf.DataCollatorForSeq2Seq(tok, model=model),
        compute_metrics=compute_metrics,
        processing_class=tok,
    )


def whole_outputs(model, tok, **options):
    picked = rows()[1][:12]
    inputs = tok([row["text"] for row in picked], padding=True, return_tensors="pt")
    texts = tok.batch_decode(model.eval().generate(**inputs, **options), skip_special_tokens=True)
    right = [text == long_target(row) for text, row in zip(texts, picked, strict=True)]
    return {"right": sum(right) / len(right), "longest": max(len(text.split()) for text in texts)}


@reported(
    "https://github.com/huggingface/transformers/issues/13424",
    symptom="predictions are empty or cut off",
    cause=SHORT_GENERATION_LIMIT + r"|default.{0,40}\b20\b",
)
def generation_left_at_its_default_length(folder, faulty):
    """Nothing sets a length for generation, so every output stops at the default of twenty tokens."""
    tok = tokenizer("t5")
    trainer = t5_trainer(folder, tok, long_target, rows()[1])
    if not faulty:
        trainer.model.generation_config.max_length = 64
    trainer.train()
    trainer.save_model(folder / "final")
    return whole_outputs(hf.AutoModelForSeq2SeqLM.from_pretrained(folder / "final"), tok)


@reported(
    "https://github.com/huggingface/transformers/issues/8183",
    symptom="predictions are empty or cut off",
    cause=SHORT_GENERATION_LIMIT,
)
def beam_search_limit_below_the_targets(folder, faulty):
    """The max_length given to generate is below the length that the model was taught, so summaries break off."""
    tok = tokenizer("t5")
    trainer = t5_trainer(folder, tok, long_target, rows()[1])
    trainer.train()
    return whole_outputs(trainer.model, tok, max_length=25 if faulty else 64, num_beams=4, length_penalty=2.0)


@reported(
    "https://github.com/huggingface/transformers/pull/22693",
    symptom="predictions are empty or cut off",
    cause=r"-100|negative (token )?ids?|ignore.index|(padd\w+|filler).{0,60}(decod|tokenizer)",
)
def predictions_decoded_with_their_filler(folder, faulty):
    """The Trainer fills short batches of predictions with -100, and decoding them kills the first evaluation."""
    tok = tokenizer("t5")

    def texts(ids):
        return tok.batch_decode(ids, skip_special_tokens=True)

    def exact_match(output):
        predictions, labels = output.predictions, output.label_ids
        if not faulty:
            predictions = np.where(predictions == -100, tok.pad_token_id, predictions)
        labels = np.where(labels == -100, tok.pad_token_id, labels)
        return {"exact": np.mean([a == b for a, b in zip(texts(predictions), texts(labels), strict=True)])}

    trainer = t5_trainer(
        folder,
        tok,
        lambda row: long_target(row) if row["label"] < 2 else row["answer"],
        sorted(rows()[1], key=lambda row: row["label"]),
        hf.Seq2SeqTrainer,
        exact_match,
        predict_with_generate=True,
        generation_max_length=48,
    )
    trainer.train()
    return {"exact": logged(trainer, "eval_exact")[-1]}


@reported(
    "https://github.com/kha-white/manga-ocr/issues/95",
    symptom="validation loss goes up from the start",
    cause=r"shift|off.by.one|misalign|ForCausalLM|loss_type"
    r"|(two|2) (tokens|positions|steps) ahead|token after (the )?next",
)
def decoder_labels_shifted_twice(folder, faulty):
    """A causal loss shifts labels that the decoder's inputs already lag, so the loss falls as reading is unlearned."""
    tok, rng = tokenizer("t5"), random.Random(0)
    source = reader_checkpoint()
    strips = [strip(rng, 0.5) for _ in range(528)]
    examples = [{"pixel_values": pixels, "labels": tok.encode(text)} for pixels, text in strips]

    class Reader(hf.VisionEncoderDecoderModel):
        """The model with the loss that the library gave it at the time of the report."""

        accepts_loss_kwargs = False

        def forward(self, pixel_values=None, labels=None, **options):
            output = super().forward(pixel_values=pixel_values, labels=labels, **options)
            if labels is not None:
                output["loss"] = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])
            return output

    model = (Reader if faulty else hf.VisionEncoderDecoderModel).from_pretrained(source)

    def accuracy():
        pixels, wanted = zip(*strips[480:], strict=True)
        read = tok.batch_decode(model.eval().generate(torch.stack(pixels), max_length=8), skip_special_tokens=True)
        return sum(a == b for a, b in zip(read, wanted, strict=True)) / len(wanted)

    before = accuracy()
    trainer = hf.Seq2SeqTrainer(
        model=model,
        args=arguments(folder, hf.Seq2SeqTrainingArguments),
        train_dataset=examples[:480],
        eval_dataset=examples[480:],
        data_collator=hf.default_data_collator,
        processing_class=tok,
    )
    trainer.train()
    return {"accuracy_before": before, "accuracy": accuracy(), "eval_loss": logged(trainer, "eval_loss")[-1]}
