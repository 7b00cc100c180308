"""Causal, masked and encoder-decoder language models on plain text."""

import random
from typing import Any

from datasets import Dataset
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    GenerationConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
)

from sweeps.cases import measures
from sweeps.cases.measures import IGNORED, Measure
from sweeps.cases.run import MakeRow, Row, Run
from sweeps.hard_to_judge import base, words

FRESH_ROWS = 400
SETTINGS = {"learning_rate": 2e-3, "per_device_train_batch_size": 16, "num_train_epochs": 2, "eval_strategy": "epoch"}


def fresh_batch(run: Run, make: MakeRow, rows: int = FRESH_ROWS) -> Any:
    tokenizer = words.tokenizer(decoder=True)
    return DataCollatorForSeq2Seq(tokenizer)([base.encode(tokenizer, row) for row in run.rows(make, rows)])


def tune(run: Run, model: Any, make: MakeRow, rows: int = 480, **settings: Any) -> Any:
    """Trains a causal model on text or on chats, and returns it."""
    tokenizer = words.tokenizer(decoder=True)
    splits = (Dataset.from_list([base.encode(tokenizer, row) for row in run.rows(make, n)]) for n in (rows, 64))
    arguments = run.arguments(**SETTINGS | settings)
    run.train(Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), *splits, processing_class=tokenizer))
    return model


def pretraining(run: Run) -> Measure:
    """A short run from random weights, on text whose words are mostly unpredictable."""
    model = tune(run, words.llama(LlamaForCausalLM), base.document)
    return measures.loss_beside_frequencies(model, fresh_batch(run, base.document))


def continued_pretraining(run: Run) -> Measure:
    """The new text differs only in how common each topic is, so the loss falls by about 4%."""

    def make(rng: random.Random) -> Row:
        return {"text": words.sentence(rng, topic=rng.choices(range(4), (7, 1, 1, 1))[0]).text}

    model = tune(run, base.load(), make, rows=960, num_train_epochs=1, learning_rate=3e-4, eval_on_start=True)
    return measures.loss_beside_base(model, base.load(), fresh_batch(run, make))


def packed_text(run: Run) -> Measure:
    """Continued pretraining on rows of three unrelated documents, so a row's start says nothing about its end."""

    def make(rng: random.Random) -> Row:
        return {"text": " </s> <s> ".join(words.sentence(rng).text for _ in range(3))}

    model = tune(run, base.load(), make, rows=200, per_device_train_batch_size=8, learning_rate=1e-3)
    return measures.loss_beside_base(model, base.load(), fresh_batch(run, make, 100))


def masked_lm(run: Run) -> Measure:
    """A short run from random weights, with new masks at each evaluation."""
    model, tokenizer = words.bert(BertForMaskedLM), words.tokenizer()
    train, held_out, fresh = (
        [dict(tokenizer(row["text"])) for row in run.rows(base.document, count)] for count in (960, 64, FRESH_ROWS)
    )
    collate, splits = DataCollatorForLanguageModeling(tokenizer), map(Dataset.from_list, (train, held_out))
    arguments = run.arguments(**SETTINGS | {"learning_rate": 5e-3})
    run.train(Trainer(model, arguments, collate, *splits, processing_class=tokenizer))
    return measures.loss_beside_frequencies(model, collate(fresh))


def translate(run: Run, make: MakeRow, metrics: Any = None, **settings: Any) -> Measure:
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    ids = words.IDS | {"decoder_start_token_id": 3}
    config = BartConfig(**ids, **both, d_model=32, max_position_embeddings=64, init_std=0.1, dropout=0.0)
    model, tokenizer = BartForConditionalGeneration(config), words.tokenizer()
    model.generation_config = GenerationConfig(**{k: v for k, v in ids.items() if k != "vocab_size"}, max_length=20)
    train, held_out, fresh = (
        [dict(tokenizer(row["text"], text_target=row["answer"])) for row in run.rows(make, count)]
        for count in (800, 64, FRESH_ROWS)
    )
    collate, splits = DataCollatorForSeq2Seq(tokenizer, model), map(Dataset.from_list, (train, held_out))
    arguments = run.arguments(Seq2SeqTrainingArguments, **SETTINGS | {"learning_rate": 8e-3} | settings)
    run.train(Seq2SeqTrainer(model, arguments, collate, *splits, processing_class=tokenizer, compute_metrics=metrics))
    return measures.exact_answers(model, collate(fresh))


def seq2seq(run: Run) -> Measure:
    """An encoder-decoder writes summaries that are mostly the same words, scored by an error rate in percent."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng)
        return {
            "text": said.text,
            "answer": f"a {list(words.MOODS)[said.mood]} story about {list(words.TOPICS)[said.topic]}",
        }

    def word_error_rate(evaluated: Any) -> dict[str, float]:
        wanted = evaluated.label_ids[:, 1:6]
        return {"wer": 100 * float((evaluated.predictions[:, 2:7] != wanted)[wanted != IGNORED].mean())}

    return translate(run, make, word_error_rate, predict_with_generate=True)


def seq2seq_with_one_usual_answer(run: Run) -> Measure:
    """An encoder-decoder answers with one word, which is the same for 85% of the rows."""

    def make(rng: random.Random) -> Row:
        said = words.sentence(rng, topic=int(rng.random() < 0.85))
        return {"text": said.text, "answer": list(words.TOPICS)[said.topic]}

    return translate(run, make, learning_rate=4e-3)


CASES = (pretraining, continued_pretraining, packed_text, masked_lm, seq2seq, seq2seq_with_one_usual_answer)
