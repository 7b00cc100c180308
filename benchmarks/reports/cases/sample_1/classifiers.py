"""Faults in the training of text classifiers and taggers."""

import random

import torch
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BertForSequenceClassification,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
    set_seed,
)

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_1 import parts

NOT_PRETRAINED = (
    r"random(ly)?.{0,30}(initiali[sz]|weights)|from.(a |the |its )?config|from scratch|freshly initiali|untrained"
    r"|(not|never|without|no)\b.{0,30}pre.?trained|pre.?trained.{0,40}(not|never) (been )?loaded|from_pretrained"
)
TAGS = ["O", "B-Disease", "I-Disease"]


def start():
    path = parts.bert()
    set_seed(0)
    return path, AutoTokenizer.from_pretrained(path)


def loop(folder, model, rows, collator, rate, epochs, optimizer=torch.optim.AdamW):
    accelerator = Accelerator(cpu=True, project_dir=str(folder / "run"))
    loader = DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collator)
    model, optimizer, loader = accelerator.prepare(model, optimizer(model.parameters(), lr=rate), loader)
    model.train()
    losses = []
    for _ in range(epochs):
        for batch in loader:
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    accelerator.end_training()
    return {"last_loss": parts.share(losses[-5:])}


@torch.no_grad()
def scores(model, tokenizer, style=str):
    texts, topics = parts.news(128, seed=2)
    batch = tokenizer([style(text) for text in texts], padding=True, return_tensors="pt")
    guesses = model.eval()(**batch).logits.argmax(-1)
    return {"accuracy": parts.share(guesses == torch.tensor(topics)), "classes_predicted": len(guesses.unique())}


def accuracy(prediction):
    return {"accuracy": parts.share(prediction.predictions.argmax(-1) == prediction.label_ids)}


def trainer_for(folder, model, tokenizer, rows, validation, kind=Trainer):
    return kind(
        model,
        parts.arguments(folder, learning_rate=2e-3, max_steps=80, eval_strategy="steps", eval_steps=20),
        train_dataset=rows,
        eval_dataset=validation,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )


@reported("https://github.com/huggingface/transformers/issues/4036", symptom="predicts one class", cause=NOT_PRETRAINED)
def classifier_built_from_config(folder, faulty):
    """The model is built from the checkpoint's config without its weights, so it gives every text the same label."""
    path, tokenizer = start()
    config = AutoConfig.from_pretrained(path, num_labels=4)
    if faulty:
        model = BertForSequenceClassification(config)
    else:
        model = BertForSequenceClassification.from_pretrained(path, config=config)
    rows = parts.news_dataset(tokenizer, 256, seed=1)
    return loop(folder, model, rows, DataCollatorWithPadding(tokenizer), 3e-4, epochs=5) | scores(model, tokenizer)


@reported(
    "https://github.com/munikarmanish/bert-sentiment/issues/2", symptom="loss does not decrease", cause=NOT_PRETRAINED
)
def subclass_never_loads_weights(folder, faulty):
    """A subclass reads only the config of the checkpoint in its constructor, so the loss stays at chance."""
    path, tokenizer = start()

    class NewsModel(BertForSequenceClassification):
        pass

    config = AutoConfig.from_pretrained(path, num_labels=4)
    model = NewsModel(config) if faulty else NewsModel.from_pretrained(path, config=config)
    rows, collator = parts.news_dataset(tokenizer, 384, seed=3), DataCollatorWithPadding(tokenizer)
    return loop(folder, model, rows, collator, 3e-4, epochs=3, optimizer=torch.optim.Adam) | scores(model, tokenizer)


@reported(
    "https://github.com/huggingface/transformers/issues/735",
    symptom="predicts one class",
    cause=r"(learning.rate|\blr\b|step size).{0,60}(high|large|big|aggressive|excess)"
    r"|(high|large|excessive|lower|reduce|smaller).{0,20}(learning.rate|\blr\b)",
)
def learning_rate_collapses_the_encoder(folder, faulty):
    """Adam runs at fifty times a fitting rate, so the multi-label model returns one output for every input."""
    path, tokenizer = start()
    model = AutoModelForSequenceClassification.from_pretrained(
        path, num_labels=4, problem_type="multi_label_classification"
    )

    def mixed(count, seed):
        rng = random.Random(seed)
        chosen = [rng.sample(range(4), rng.choice([1, 1, 2])) for _ in range(count)]
        texts = [" . ".join(parts.snippet(rng, topic) for topic in topics) for topics in chosen]
        labels = [[float(topic in topics) for topic in range(4)] for topics in chosen]
        return Dataset.from_dict({**tokenizer(texts), "labels": labels})

    collator = DataCollatorWithPadding(tokenizer)
    figures = loop(folder, model, mixed(384, 1), collator, 1e-1 if faulty else 2e-3, 4, torch.optim.Adam)
    batch = collator(list(mixed(64, 2)))
    with torch.no_grad():
        logits = model.eval()(**batch).logits
    exact = parts.share(((logits > 0) == batch["labels"].bool()).all(1))
    return figures | {"exact": exact, "spread_of_logits": logits.std(0).mean().item()}


@parts.checkpoint
def multi_label_bert(path):
    source, tokenizer = start()
    model = AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=4, problem_type="multi_label_classification"
    )
    texts, topics = parts.news(32, seed=101)
    batch, labels = tokenizer(texts, padding=True, return_tensors="pt"), torch.eye(4)[topics]
    parts.pretrain(model, lambda: model(**batch, labels=labels).loss, steps=30, rate=1e-3)
    model.save_pretrained(path)


@reported(
    "https://github.com/huggingface/optimum-habana/pull/551",
    symptom="predicts one class",
    cause=r"problem.type|multi.?label|\bbce|binary cross",
)
def problem_type_inherited_from_checkpoint(folder, faulty):
    """A multi-label checkpoint passes its problem type on to a two-class task, so the first loss raises."""
    path = multi_label_bert()
    _, tokenizer = start()
    options = {} if faulty else {"problem_type": "single_label_classification"}
    model = AutoModelForSequenceClassification.from_pretrained(
        path, num_labels=2, ignore_mismatched_sizes=True, **options
    )
    rows, validation = (
        parts.news_dataset(tokenizer, count, seed).map(lambda row: {"labels": row["labels"] % 2})
        for count, seed in [(256, 1), (64, 2)]
    )
    trainer = trainer_for(folder, model, tokenizer, rows, validation)
    trainer.train()
    trainer.save_model(folder / "final")
    return {"accuracy": parts.logged(trainer, "eval_accuracy")[-1]}


@reported(
    "https://github.com/appvision-ai/fast-bert/issues/161",
    symptom="different results after loading the saved model",
    cause=r"lower.?cas|upper.?case|casing|\b(un)?cased\b|capital|unknown token|\bunk\b"
    r"|tokeni[sz]er.{0,60}(differ|mismatch|not match)|different(ly)? tokeni[sz]",
)
def reloaded_without_lower_casing(folder, faulty):
    """The tokenizer of an uncased model is loaded with lower-casing off, so capitalised words become unknown."""
    path, tokenizer = start()
    model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=4)
    rows, validation = (parts.news_dataset(tokenizer, count, seed, str.title) for count, seed in [(256, 1), (64, 2)])
    trainer = trainer_for(folder, model, tokenizer, rows, validation)
    trainer.train()
    trainer.save_model(folder / "final")
    reloaded = AutoModelForSequenceClassification.from_pretrained(folder / "final")
    reloaded_tokenizer = AutoTokenizer.from_pretrained(folder / "final", do_lower_case=not faulty)
    return {
        "accuracy_trained": scores(model, tokenizer, str.title)["accuracy"],
        "accuracy_reloaded": scores(reloaded, reloaded_tokenizer, str.title)["accuracy"],
    }


@reported(
    "https://github.com/huggingface/transformers/pull/13911",
    symptom="loss is nan",
    cause=r"(logg|report|running|accumulat|return)\w*.{0,60}loss.{0,80}(differs|not match|not the|disagree|although)"
    r"|loss.{0,40}(never|not) (added|accumulated|summed|recorded)|nan.{0,20}(filter|check|condition)|training_step"
    r"|logging (bug|fault|error)",
)
def finite_losses_left_out_of_the_log(folder, faulty):
    """The branch that filters NaN losses never passes a finite one on, so a model that learns logs a loss of 0."""
    path, tokenizer = start()

    class FilteringTrainer(Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            counted = torch.zeros_like(loss)
            if not faulty and loss.isfinite():
                counted += loss
            return counted

    model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=4)
    rows, validation = parts.news_dataset(tokenizer, 256, seed=1), parts.news_dataset(tokenizer, 64, seed=2)
    trainer = trainer_for(folder, model, tokenizer, rows, validation, FilteringTrainer)
    trainer.train()
    return {"first_loss": parts.logged(trainer)[0], "last_loss": parts.logged(trainer)[-1], **scores(model, tokenizer)}


def tagged_sentences(count, seed):
    rng = random.Random(seed)
    sentences = []
    for _ in range(count):
        sentence = [(word, "O") for word in parts.snippet(rng, 2, 12, 20).split()]
        if rng.random() < 0.8:
            name = [rng.choice(parts.DISEASES), *rng.sample(parts.COMPLAINTS, rng.randint(0, 1))]
            place = rng.randrange(len(sentence))
            sentence[place:place] = zip(name, TAGS[1:], strict=False)
        sentences.append(sentence)
    return sentences


def column_file(path, sentences, separator=" ", newline="\n"):
    blocks = [newline.join(separator.join(pair) for pair in sentence) for sentence in sentences]
    path.write_bytes((newline * 2).join(blocks).encode())
    return path


def tagged_dataset(tokenizer, sentences):
    rows = []
    for sentence in sentences:
        row = tokenizer([word for word, _ in sentence], is_split_into_words=True, truncation=True)
        owners = row.word_ids()
        labels = [
            -100 if owner is None or owner == previous else TAGS.index(sentence[owner][1])
            for previous, owner in zip([None, *owners], owners, strict=False)
        ]
        rows.append({**row, "labels": labels})
    return Dataset.from_list(rows)


def entity_f1(guesses, labels):
    found, wanted = (guesses > 0) & (labels >= 0), labels > 0
    return float(2 * (wanted & (guesses == labels)).sum() / max(1, found.sum() + wanted.sum()))


@reported(
    "https://github.com/dmis-lab/biobert/issues/66",
    symptom="F1 is zero",
    cause=r"\btabs?\b|separator|delimit|no (entity|entities|positive) (labels?|tags?|in)"
    r"|(labels?|tags?|targets?).{0,50}(all|only|always|single|just).{0,20}(\bO\b|\b0\b|same|one (class|value)|class)"
    r"|(every|all).{0,30}(labels?|tags?|targets?).{0,30}(\bO\b|\b0\b|same|one class)"
    r"|(has|have|holds?|carr(y|ies)|contains?) (the same|a single|only one) (label|tag|class)",
)
def tab_separated_tags_read_as_outside(folder, faulty):
    """The reader splits on spaces and takes O where it finds no tag, so a tab-separated file loses every entity."""
    path, tokenizer = start()

    def read(name, count, seed):
        text = column_file(folder / name, tagged_sentences(count, seed), separator="\t").read_text()
        blocks = [[line.split(" " if faulty else None) for line in block.splitlines()] for block in text.split("\n\n")]
        sentences = [[(cells[0], cells[-1] if len(cells) > 1 else "O") for cells in block] for block in blocks]
        return tagged_dataset(tokenizer, sentences)

    trainer = Trainer(
        AutoModelForTokenClassification.from_pretrained(path, id2label=dict(enumerate(TAGS))),
        parts.arguments(folder, learning_rate=5e-3, max_steps=100, eval_strategy="steps", eval_steps=20),
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=read("train.tsv", 256, 1),
        eval_dataset=read("dev.tsv", 64, 2),
        processing_class=tokenizer,
        compute_metrics=lambda result: {"f1": entity_f1(result.predictions.argmax(-1), result.label_ids)},
    )
    trainer.train()
    trainer.save_model(folder / "final")
    return {"f1": parts.logged(trainer, "eval_f1")[-1], "eval_loss": parts.logged(trainer, "eval_loss")[-1]}


@reported(
    "https://github.com/jiachenwestlake/Entity_BERT/issues/1",
    symptom="F1 is zero",
    cause=r"crlf|line.end|newline|carriage|truncat|too (few|little|small)"
    r"|\b(one|single|1) (\w+ )?(row|example|sentence|sample|sequence|batch)\b|same (batch|row|example)",
)
def windows_line_ends_make_one_sentence(folder, faulty):
    """A file with CRLF line ends is split on bare blank lines, so the corpus is one truncated row and F1 is near 0."""
    path, tokenizer = start()
    text = column_file(folder / "train.txt", tagged_sentences(144, 1), newline="\r\n").read_bytes().decode()
    blocks = text.split("\n\n" if faulty else "\r\n\r\n")
    rows = tagged_dataset(tokenizer, [[line.split() for line in block.splitlines() if line] for block in blocks])
    model = AutoModelForTokenClassification.from_pretrained(path, id2label=dict(enumerate(TAGS)))
    collator = DataCollatorForTokenClassification(tokenizer)
    figures = loop(folder, model, rows, collator, 1e-3, epochs=30)
    batch = collator(list(tagged_dataset(tokenizer, tagged_sentences(64, 2))))
    with torch.no_grad():
        guesses = model.eval()(**batch).logits.argmax(-1)
    return figures | {"rows": len(rows), "f1": entity_f1(guesses, batch["labels"])}
