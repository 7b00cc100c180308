"""Recipes for the text checkpoints. Each trains its upper layers only, to fit in a minute on one core."""

from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
)
from trl import SFTConfig, SFTTrainer

from sweeps.cases import measures
from sweeps.cases.measures import IGNORED, Measure
from sweeps.cases.run import Row, Run
from sweeps.checkpoints import sentences
from sweeps.checkpoints.recipe import SETTINGS, accuracy, freeze_below, splits

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
T5 = "google-t5/t5-small"


def smollm_chat(run: Run) -> Measure:
    """SmolLM2-135M-Instruct with LoRA turns an order into a shipping label."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(SMOLLM),
        AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32"),
    )

    def chat(row: Row) -> Row:
        # Without a system turn, the template adds a long one.
        prompt = [{"role": "system", "content": "Label"}, {"role": "user", "content": row["text"]}]
        return {"prompt": prompt, "completion": [{"role": "assistant", "content": row["target"]}]}

    def encode(row: Row) -> Row:
        prompt = tokenizer.apply_chat_template(chat(row)["prompt"], add_generation_prompt=True, return_dict=False)
        answer = tokenizer(row["target"] + tokenizer.eos_token)["input_ids"]
        return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}

    train, held_out = (Dataset.from_list([chat(row) for row in rows]) for rows in splits(run, sentences.order, 120, 32))
    modules = ["q_proj", "v_proj", "o_proj", "down_proj"]
    trainer = SFTTrainer(
        model,
        run.arguments(SFTConfig, **SETTINGS, learning_rate=2e-3, per_device_train_batch_size=4),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=modules, layers_to_transform=list(range(20, 30))
        ),
    )
    run.train(trainer)
    batch = DataCollatorForSeq2Seq(tokenizer)([encode(row) for row in run.rows(sentences.order, 12)])
    trained = measures.row_losses(trainer.model, batch)
    with trainer.model.disable_adapter():
        return measures.compare("loss", trained, measures.row_losses(trainer.model, batch), lower_is_better=True)


def distilbert(kind: Any, labels: list[str]) -> Any:
    ids = {label: index for index, label in enumerate(labels)}
    model = kind.from_pretrained(DISTILBERT, id2label=dict(enumerate(labels)), label2id=ids)
    freeze_below(model.distilbert, 4)
    return model


def distilbert_classes(run: Run) -> Measure:
    """DistilBERT sorts sentences into four topics."""
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    model, collate = (
        distilbert(AutoModelForSequenceClassification, list(sentences.TOPICS)),
        DataCollatorWithPadding(tokenizer),
    )

    def encode(rows: list[Row]) -> list[Row]:
        return [{**tokenizer(row["text"]), "labels": row["target"]} for row in rows]

    datasets = (Dataset.from_list(encode(rows)) for rows in splits(run, sentences.review, 640, 160))
    arguments = run.arguments(**SETTINGS, learning_rate=2e-4, per_device_train_batch_size=16)
    run.train(Trainer(model, arguments, collate, *datasets, processing_class=tokenizer, compute_metrics=accuracy))
    batch = collate(encode(run.rows(sentences.review, 48)))
    return measures.accuracy(measures.predict(model, batch).logits, batch["labels"])


def distilbert_tags(run: Run) -> Measure:
    """DistilBERT tags people and places."""
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    model = distilbert(AutoModelForTokenClassification, sentences.TAGS)
    collate = DataCollatorForTokenClassification(tokenizer)

    def encode(row: Row) -> Row:
        tokens = tokenizer(row["text"].split(), is_split_into_words=True)
        words = tokens.word_ids()
        firsts = [None if word == before else word for before, word in zip([None, *words], words, strict=False)]
        return {**tokens, "labels": [IGNORED if word is None else row["target"][word] for word in firsts]}

    def f1(evaluated: Any) -> dict[str, float]:
        labelled = evaluated.label_ids != IGNORED
        found, wanted = evaluated.predictions.argmax(-1)[labelled], evaluated.label_ids[labelled]
        return {"f1": float(2 * ((found == wanted) & (wanted > 0)).sum() / ((found > 0).sum() + (wanted > 0).sum()))}

    datasets = (Dataset.from_list([encode(row) for row in rows]) for rows in splits(run, sentences.event, 480, 120))
    arguments = run.arguments(**SETTINGS, learning_rate=2e-4, per_device_train_batch_size=12)
    run.train(Trainer(model, arguments, collate, *datasets, processing_class=tokenizer, compute_metrics=f1))
    batch = collate([encode(row) for row in run.rows(sentences.event, 32)])
    return measures.tags(measures.predict(model, batch).logits, batch["labels"])


def t5_small(run: Run) -> Measure:
    """T5-small turns an order into a shipping label."""
    tokenizer, model = AutoTokenizer.from_pretrained(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    model.encoder.requires_grad_(False)
    collate = DataCollatorForSeq2Seq(tokenizer, model)

    def encode(rows: list[Row]) -> list[Row]:
        return [dict(tokenizer(f"label: {row['text']}", text_target=row["target"])) for row in rows]

    batch = collate(encode(run.rows(sentences.order, 16)))
    before = measures.row_losses(model, batch)
    datasets = (Dataset.from_list(encode(rows)) for rows in splits(run, sentences.order, 320, 64))
    arguments = run.arguments(Seq2SeqTrainingArguments, **SETTINGS, learning_rate=1e-3, per_device_train_batch_size=8)
    run.train(Seq2SeqTrainer(model, arguments, collate, *datasets, processing_class=tokenizer))
    return measures.compare("loss", measures.row_losses(model, batch), before, lower_is_better=True)
