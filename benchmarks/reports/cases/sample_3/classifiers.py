"""Faults in the training of text encoders: classifiers, taggers and span finders."""

import random

import torch
import transformers as hf
from datasets import Dataset

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2.parts import (
    ANIMALS,
    IDS,
    IMAGE,
    MASK,
    NAMES,
    PLACES,
    SIZE,
    TOO_HIGH_RATE,
    TRAITS,
    arguments,
    checkpoint,
    logged,
    rows,
    tokenizer,
)
from benchmarks.reports.cases.sample_3.parts import NO_WEIGHTS, accelerator_for, loader, masked_checkpoint, update


def fit(folder, model, tok, examples, groups, epochs, loss_of=None):
    """A plain loop with warm-up, decay and clipping."""
    accelerator = accelerator_for(folder)
    batches = loader(examples, hf.DataCollatorWithPadding(tok), shuffle=True)
    optimizer = torch.optim.AdamW(groups)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 5, epochs * len(batches))
    model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, batches, schedule)
    model.train()
    for _ in range(epochs):
        for batch in batches:
            loss = loss_of(model, batch) if loss_of else model(**batch).loss
            update(accelerator, loss, model, optimizer, schedule)
            accelerator.log({"loss": loss.item()})
    accelerator.end_training()
    return accelerator.unwrap_model(model).eval()


def tagging_trainer(folder, model, tok, train, held_out, compute_metrics, **options):
    """A Trainer on sentences given as lists of (word, tag)."""

    def encode(pairs):
        words, tags = zip(*pairs, strict=True)
        return {**tok(" ".join(words)), "labels": [-100, *tags, -100]}

    return hf.Trainer(
        model=model,
        args=arguments(folder, **options),
        train_dataset=Dataset.from_list([encode(pairs) for pairs in train]),
        eval_dataset=Dataset.from_list([encode(pairs) for pairs in held_out]),
        data_collator=hf.DataCollatorForTokenClassification(tok),
        compute_metrics=compute_metrics,
        processing_class=tok,
    )


def token_accuracy(output):
    return {"accuracy": (output.predictions.argmax(-1) == output.label_ids)[output.label_ids != -100].mean()}


@reported(
    "https://github.com/ThilinaRajapakse/simpletransformers/issues/234",
    symptom="always predicts the same label",
    cause=r"(learning.rate|\blr\b|step size).{0,80}too (low|small|little)"
    r"|(low|small|tiny|raise|increase|higher|larger|separate).{0,20}(learning.rate|\blr\b)"
    r"|(head|classifier).{0,60}(barely|hardly|under.?train|too slow)",
)
def new_head_at_the_encoders_learning_rate(folder, faulty):
    """A multi-label head learns at the encoder's small rate, so every text gets nearly the same scores."""
    tok, topics = tokenizer("encoder"), [*ANIMALS, *PLACES]

    def encode(row):
        present = {row["item"].split()[-1], PLACES[row["label"]]}
        return {**tok(row["text"]), "labels": [float(topic in present) for topic in topics]}

    train, held_out = ([encode(row) for row in split] for split in rows())
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        checkpoint("bert"), num_labels=len(topics), problem_type="multi_label_classification"
    )
    groups = [
        {"params": model.bert.parameters(), "lr": 1e-3},
        {"params": model.classifier.parameters(), "lr": 1e-3 if faulty else 2.5e-2},
    ]
    fit(folder, model, tok, train, groups, epochs=9)
    model.save_pretrained(folder / "final")
    tok.save_pretrained(folder / "final")
    batch = hf.DataCollatorWithPadding(tok)(held_out)
    with torch.no_grad():
        chosen = model(**batch).logits > 0
    f1 = 2 * (chosen * batch["labels"]).sum() / (chosen.sum() + batch["labels"].sum())
    return {"f1": f1.item(), "distinct_predictions": len(chosen.unique(dim=0))}


@reported(
    "https://github.com/allenai/longformer/issues/170", symptom="always predicts the same label", cause=TOO_HIGH_RATE
)
def longformer_at_a_huge_learning_rate(folder, faulty):
    """A rate hundreds of times the usual one wrecks the encoder, and every document gets the same output."""
    tok = tokenizer("encoder")

    def encode(row):
        return {**tok("what lives in the forest and sea ?", row["text"]), "labels": int(row["label"] < 2)}

    train, held_out = (Dataset.from_list([encode(row) for row in split]) for split in rows())
    trainer = hf.Trainer(
        model=hf.AutoModelForSequenceClassification.from_pretrained(masked_checkpoint("longformer"), num_labels=2),
        args=arguments(folder, learning_rate=1.0 if faulty else 4e-3, warmup_steps=5, num_train_epochs=3),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tok,
    )
    trainer.train()
    output = trainer.predict(held_out)
    chosen = output.predictions.argmax(-1)
    return {"accuracy": float((chosen == output.label_ids).mean()), "labels_predicted": len(set(chosen))}


@reported(
    "https://github.com/airsplay/vokenization/issues/9",
    symptom="cannot reproduce the reported score",
    cause=TOO_HIGH_RATE,
)
def script_default_rate_too_high_for_the_task(folder, faulty):
    """The script's learning rate is more than this task bears, and accuracy stays at chance."""
    tok = tokenizer("encoder")
    train, held_out = ([{**tok(row["text"], row["item"]), "labels": row["label"]} for row in split] for split in rows())
    model = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint("bert"), num_labels=4)
    fit(folder, model, tok, train, [{"params": model.parameters(), "lr": 4e-2 if faulty else 3e-3}], epochs=3)
    batch = hf.DataCollatorWithPadding(tok)(held_out)
    with torch.no_grad():
        return {"accuracy": (model(**batch).logits.argmax(-1) == batch["labels"]).float().mean().item()}


@reported(
    "https://github.com/huggingface/transformers/issues/10177",
    symptom="accuracy drops after save and load",
    cause=NO_WEIGHTS,
)
def local_copy_built_from_its_configuration(folder, faulty):
    """The local copy is opened with from_config, which loads no weights, so the tagger starts from nothing."""
    tok, rng, kinds = tokenizer("encoder"), random.Random(0), [NAMES, TRAITS, ANIMALS]

    def sentence(share):
        tags = rng.choices(range(len(kinds)), k=rng.randint(6, 10))
        return [(rng.choice(kinds[tag][: int(share * len(kinds[tag]))]), tag) for tag in tags]

    train, held_out = [sentence(0.75) for _ in range(480)], [sentence(1) for _ in range(96)]
    source = masked_checkpoint("bert")
    config = hf.AutoConfig.from_pretrained(source, num_labels=len(kinds))
    if faulty:
        model = hf.AutoModelForTokenClassification.from_config(config)
    else:
        model = hf.AutoModelForTokenClassification.from_pretrained(source, config=config)
    trainer = tagging_trainer(folder, model, tok, train, held_out, token_accuracy, learning_rate=1e-3)
    trainer.train()
    return {"accuracy": logged(trainer, "eval_accuracy")[-1]}


@reported(
    "https://github.com/grammarly/gector/issues/144",
    symptom="suspiciously high accuracy",
    cause=r"imbalanc|unbalanc|skew|majority|dominat|most (common|frequent) (tag|label|class)|\bKEEP\b.{0,20}tag"
    r"|(one|single|same) (tag|label|class).{0,60}(\d\d ?%|most|nearly all|almost all)"
    r"|(\d\d ?%|most|nearly all|almost all) of.{0,30}(tags|labels|tokens)",
)
def accuracy_dominated_by_the_keep_tag(folder, faulty):
    """Nearly every word is tagged as fine, so accuracy over words hides how many errors go uncorrected."""
    tok, rng = tokenizer("encoder"), random.Random(0)
    keep, delete, replace = range(3)

    def sentence(row):
        pairs = [(word, keep) for word in f"{row['text']} . {row['answer']} {row['diet']}".split()]
        if rng.random() < 0.8:
            pairs.insert(rng.randrange(len(pairs)), (rng.choice(["is", "and", "what"]), delete))
        else:
            pairs[0] = (rng.choice(NAMES), replace)
        return pairs

    def correction_metrics(output):
        chosen, wanted = output.predictions.argmax(-1), output.label_ids
        return {
            "sentence_accuracy": ((chosen == wanted) | (wanted == -100)).all(-1).mean(),
            "edit_recall": (chosen == wanted)[wanted > keep].mean(),
        }

    train, held_out = ([sentence(row) for row in split] for split in rows())
    model = hf.AutoModelForTokenClassification.from_pretrained(checkpoint("bert"), num_labels=3)
    trainer = tagging_trainer(folder, model, tok, train, held_out, token_accuracy if faulty else correction_metrics)
    trainer.train()
    return {
        "reported_accuracy": logged(trainer, "eval_accuracy" if faulty else "eval_sentence_accuracy")[-1],
        "sentences_corrected": float(correction_metrics(trainer.predict(trainer.eval_dataset))["sentence_accuracy"]),
    }


@reported(
    "https://github.com/huggingface/transformers/pull/1549",
    symptom="cannot reproduce the reported score",
    cause=r"is_impossible|answer_class|answerability"
    r"|(head|param|weight|layer|module|tensor)\w*.{0,80}(no gradient|never (get|receiv|train|updat|chang)"
    r"|not (trained|updated|in the loss)|unused|untrained)|no gradient.{0,60}(head|param|weight|layer|module)",
)
def answerability_labels_never_reach_the_model(folder, faulty):
    """Batches lack is_impossible, so XLNet's answerability head has no loss and stays as it was initialised."""
    tok, rng = tokenizer("encoder"), random.Random(0)

    def encode(row):
        impossible = rng.random() < 0.5
        inputs = tok(f"{row['text']} . {row['diet' if impossible else 'answer']}", "what habitat ?")
        summary = len(inputs["input_ids"]) - 1
        answer = summary if impossible else inputs["input_ids"].index(tok.convert_tokens_to_ids(PLACES[row["label"]]))
        positions = {"start_positions": answer, "end_positions": answer, "cls_index": summary}
        return {**inputs, **positions, "is_impossible": float(impossible)}

    train, held_out = ([encode(row) for row in split] for split in rows())
    if faulty:
        train = [{key: value for key, value in one.items() if key != "is_impossible"} for one in train]
    source = masked_checkpoint("xlnet")
    hf.set_seed(42)
    model = hf.XLNetForQuestionAnswering.from_pretrained(source)
    fit(folder, model, tok, train, [{"params": model.parameters(), "lr": 2e-3}], epochs=2)
    model.save_pretrained(folder / "final")
    tok.save_pretrained(folder / "final")
    batch = hf.DataCollatorWithPadding(tok)(held_out)
    with torch.no_grad():
        output = model(**{key: batch[key] for key in ("input_ids", "attention_mask", "cls_index")})
    impossible = batch["is_impossible"].bool()
    found = output.start_top_index[:, 0] == batch["start_positions"]
    return {
        "answerability_accuracy": ((output.cls_logits > 0) == impossible).float().mean().item(),
        "spans_found": found[~impossible].float().mean().item(),
    }


@reported(
    "https://github.com/codertimo/BERT-pytorch/issues/32",
    symptom="loss stuck",
    cause=r"ignore_index|(class|label) (0|zero).{0,60}(ignor|mask|skip|exclud|no loss|padding)"
    r"|(ignor|mask|skip|exclud)\w*.{0,40}(class|label)|(loss|criterion).{0,60}only.{0,20}(one|single) (class|label)",
)
def padding_index_also_ignores_a_class(folder, faulty):
    """One criterion that ignores index 0 serves both tasks, so "not the next sentence" is never learned."""
    tok, rng = tokenizer("encoder"), random.Random(0)
    hf.set_seed(0)

    def encode(row):
        follows = rng.random() < 0.5
        inputs = tok(row["text"], row["answer"] if follows else rng.choice(rows()[0])["text"])
        return {**inputs, "is_next": int(follows)}

    word_loss = torch.nn.CrossEntropyLoss(ignore_index=0)
    sentence_loss = word_loss if faulty else torch.nn.CrossEntropyLoss()

    def loss_of(model, batch):
        ids = batch["input_ids"]
        hidden = (torch.rand(ids.shape) < 0.15) & (ids > IMAGE)
        output = model(input_ids=ids.masked_fill(hidden, MASK), attention_mask=batch["attention_mask"])
        words = word_loss(output.prediction_logits.transpose(1, 2), ids.masked_fill(~hidden, 0))
        return words + sentence_loss(output.seq_relationship_logits, batch["is_next"])

    train, held_out = ([encode(row) for row in split] for split in rows())
    model = hf.BertForPreTraining(hf.BertConfig(**IDS, **SIZE, max_position_embeddings=130, initializer_range=0.08))
    fit(folder, model, tok, train, [{"params": model.parameters(), "lr": 3e-3}], epochs=3, loss_of=loss_of)
    batch = hf.DataCollatorWithPadding(tok)(held_out)
    with torch.no_grad():
        chosen = model(batch["input_ids"], batch["attention_mask"]).seq_relationship_logits.argmax(-1)
    return {"next_sentence_accuracy": (chosen == batch["is_next"]).float().mean().item()}
