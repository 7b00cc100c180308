"""Faults in fine-tuning text classifiers and retrievers."""

import torch
import transformers as hf
from accelerate import Accelerator
from datasets import Dataset
from peft import PeftModel, get_peft_model
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2 import parts


def loaders(collate):
    train, held_out = parts.rows()
    return DataLoader(train, 16, shuffle=True, collate_fn=collate), DataLoader(held_out, 16, collate_fn=collate)


def train_epoch(accelerator, model, optimizer, loader):
    model.train()
    total = 0.0
    for batch in loader:
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def accuracy(model, loader, call=None):
    model.eval()
    hits = [(call(batch) if call else model(**batch))["logits"].argmax(-1) == batch["labels"] for batch in loader]
    return torch.cat(hits).float().mean().item()


def mean_pooled(encoder, ids, mask):
    states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@reported(
    "https://github.com/leemengtw/leemengtaiwan.github.io/issues/9",
    symptom="accuracy stays at chance",
    cause=r"swap|positional|(argument|parameter)s?.{0,20}order|order of.{0,20}(argument|parameter)|token.type|segment"
    r"|attention.mask.{0,80}(hides?|masks? out|wrong|real tokens|padding|inverted)",
)
def mask_and_segments_swapped_in_evaluation(folder, faulty):
    """Evaluation passes segment ids where the attention mask belongs, so a model that learned scores at chance."""
    tok = parts.tokenizer("encoder")
    model = hf.AutoModelForSequenceClassification.from_pretrained(parts.checkpoint("bert"), num_labels=4)

    def collate(rows):
        first, second = [row["text"] for row in rows], [f"it is {row['item'].split()[1]}" for row in rows]
        batch = tok(first, second, padding=True, return_token_type_ids=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["label"] for row in rows])}

    def predict(batch):
        if faulty:
            return model(batch["input_ids"], batch["token_type_ids"], batch["attention_mask"])
        return model(**{key: value for key, value in batch.items() if key != "labels"})

    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders(collate))
    for _ in range(4):
        loss = train_epoch(accelerator, model, optimizer, train)
        score = accuracy(model, held_out, predict)
    accelerator.end_training()
    return {"loss": loss, "accuracy": score}


@reported(
    "https://github.com/rasbt/LLMs-from-scratch/pull/335", symptom="accuracy stays at chance", cause=parts.TOO_HIGH_RATE
)
def classifier_learning_rate_too_high(folder, faulty):
    """All of RoBERTa's layers are trained at too high a rate, and it collapses to one answer for every text."""
    tok = parts.tokenizer("encoder")
    model = hf.AutoModelForSequenceClassification.from_pretrained(parts.checkpoint("roberta"), num_labels=2)

    def collate(rows):
        batch = tok([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["label"] % 2 for row in rows])}

    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-2 if faulty else 1e-3, weight_decay=0.1)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders(collate))
    for _ in range(3):
        loss = train_epoch(accelerator, model, optimizer, train)
        score = accuracy(model, held_out)
    accelerator.end_training()
    return {"loss": loss, "accuracy": score}


@reported(
    "https://github.com/huggingface/transformers/issues/26160",
    symptom="good in training but bad at inference",
    cause=parts.UNSAVED_HEAD,
)
def trained_head_missing_from_adapter(folder, faulty):
    """The head that is trained is not one that the adapter saves, so the reloaded classifier has a random head."""
    tok = parts.tokenizer()
    base = parts.checkpoint("llama")

    def classifier():
        return hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=4)

    config = parts.lora(task_type=None if faulty else "SEQ_CLS", target_modules=["q_proj", "v_proj"])
    model = get_peft_model(classifier(), config)
    if faulty:
        # peft no longer trains the wrong copy of the head by itself.
        model.score.requires_grad_(True)
    train, held_out = (
        Dataset.from_list([{**tok(row["text"]), "labels": row["label"]} for row in split]) for split in parts.rows()
    )
    trainer = hf.Trainer(
        model=model,
        args=parts.arguments(folder, learning_rate=4e-3),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tok,
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    )
    trainer.train()
    trainer.save_model(folder / "final")
    torch.manual_seed(1)  # Inference is another process, which does not draw the same new head.
    loaded = PeftModel.from_pretrained(classifier(), folder / "final")
    loader = DataLoader(held_out, 16, collate_fn=hf.DataCollatorWithPadding(tok))
    return {"accuracy": parts.logged(trainer, "eval_accuracy")[-1], "reloaded_accuracy": accuracy(loaded, loader)}


class PairClassifier(torch.nn.Module):
    """A softmax head over the embeddings of two sentences and their difference."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.classifier = torch.nn.Linear(3 * encoder.config.hidden_size, 4)

    def forward(self, first_ids, first_mask, second_ids, second_mask, labels):
        u, v = mean_pooled(self.encoder, first_ids, first_mask), mean_pooled(self.encoder, second_ids, second_mask)
        logits = self.classifier(torch.cat([u, v, (u - v).abs()], -1))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


@reported(
    "https://github.com/huggingface/sentence-transformers/issues/27",
    symptom="good in training but bad at inference",
    cause=parts.UNSAVED_HEAD,
)
def only_the_encoder_is_saved(folder, faulty):
    """The sentence encoder is saved without the softmax head trained with it, so reloaded labels are random."""
    tok = parts.tokenizer("encoder")
    model = PairClassifier(hf.AutoModel.from_pretrained(parts.checkpoint("bert"), add_pooling_layer=False))

    def collate(rows):
        batch = {"labels": torch.tensor([row["label"] for row in rows])}
        for side, column in (("first", "text"), ("second", "diet")):
            inputs = tok([row[column] for row in rows], padding=True, return_tensors="pt")
            batch |= {f"{side}_ids": inputs["input_ids"], f"{side}_mask": inputs["attention_mask"]}
        return batch

    accelerator = Accelerator(cpu=True, project_dir=folder / "run")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders(collate))
    for _ in range(2):
        train_epoch(accelerator, model, optimizer, train)
        score = accuracy(model, held_out)
    final = folder / "final"
    model.encoder.save_pretrained(final)
    tok.save_pretrained(final)
    if not faulty:
        torch.save(model.classifier.state_dict(), final / "classifier.pt")
    accelerator.end_training()
    loaded = PairClassifier(hf.AutoModel.from_pretrained(final, add_pooling_layer=False))
    if not faulty:
        loaded.classifier.load_state_dict(torch.load(final / "classifier.pt"))
    return {"accuracy": score, "reloaded_accuracy": accuracy(loaded, held_out)}


class Retriever(torch.nn.Module):
    """Scores each query against the items of its batch."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, query_ids, query_mask, item_ids, item_mask, return_loss=True):
        queries = functional.normalize(mean_pooled(self.encoder, query_ids, query_mask), dim=-1)
        items = functional.normalize(mean_pooled(self.encoder, item_ids, item_mask), dim=-1)
        scores = 10 * queries @ items.T
        return {"loss": functional.cross_entropy(scores, torch.arange(len(scores))), "scores": scores}


@reported(
    "https://github.com/OpenMatch/TASTE/issues/8",
    symptom="crashes at the first evaluation",
    cause=r"prediction_step|(batch|input|collat)\w*.{0,60}(list|tuple|not a (dict|mapping))"
    r"|(list|tuple).{0,60}(dict|mapping|no attribute)",
)
def list_batches_reach_prediction_step(folder, faulty):
    """Batches are lists that only the overridden compute_loss understands, so the first evaluation dies."""
    tok = parts.tokenizer("t5")
    model = Retriever(hf.T5EncoderModel.from_pretrained(parts.checkpoint("t5")))

    def collate(rows):
        batch = {}
        for side, column in (("query", "text"), ("item", "item")):
            inputs = tok([row[column] for row in rows], padding=True, return_tensors="pt")
            batch |= {f"{side}_ids": inputs["input_ids"], f"{side}_mask": inputs["attention_mask"]}
        return list(batch.values()) if faulty else batch

    class ListTrainer(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(*inputs)
            return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

        def _get_num_items_in_batch(self, batch_samples, device):
            return None

    train, held_out = parts.rows()
    trainer = (ListTrainer if faulty else hf.Trainer)(
        model=model,
        args=parts.arguments(folder, remove_unused_columns=False),
        train_dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(held_out),
        data_collator=collate,
        processing_class=tok,
    )
    trainer.train()
    return {"eval_losses": parts.logged(trainer, "eval_loss")}
