"""Hand-written training loops."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from sweeps.cases import measures
from sweeps.cases.measures import Measure
from sweeps.cases.run import OUTPUT, MakeRow, Run
from sweeps.hard_to_judge import base, chat, classes, losses, words


def own_loss(model: Any, batch: Any) -> Tensor:
    return model(**batch).loss


def plain_loop(run: Run, model: Any, make: MakeRow, loss: Callable[[Any, Any], Tensor], evaluate: bool = True) -> None:
    tokenizer = words.tokenizer()
    collate = DataCollatorWithPadding(tokenizer)
    train = DataLoader(classes.dataset(run.rows(make, 960)), 32, shuffle=True, collate_fn=collate)
    held_out = DataLoader(classes.dataset(run.rows(make, 200)), 64, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    watch = run.watcher(None, model, optimizer, tokenizer)
    for _ in range(3):
        model.train()
        for batch in watch(train):
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        if evaluate:
            model.eval()
            with torch.no_grad():
                print("Evaluation loss:", torch.stack([loss(model, batch) for batch in watch(held_out)]).mean().item())
    model.save_pretrained(OUTPUT)
    tokenizer.save_pretrained(OUTPUT)


def loop_with_noisy_labels(run: Run) -> Measure:
    """A PyTorch loop on labels of which half are random."""
    model, make = classes.classifier(4), classes.noisy_topic(0.5)
    plain_loop(run, model, make, own_loss)
    return classes.judged(run, model, make)


def loop_with_its_own_loss(run: Run) -> Measure:
    """The model never sees the labels, which are 95% one class and go to a weighted loss."""

    def loss(model: Any, batch: Any) -> Tensor:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return functional.cross_entropy(logits, batch["labels"], weight=torch.tensor([1.0, 19.0]))

    model, make = classes.classifier(2), classes.mood(0.1, if_good=0.5)
    plain_loop(run, model, make, loss)
    return classes.judged(run, model, make, measures.balanced_accuracy)


def loop_without_evaluation(run: Run) -> Measure:
    """A PyTorch loop for a noisy regression, with nothing held out."""
    model = classes.classifier(1, problem_type="regression")
    plain_loop(run, model, lambda rng: losses.score(rng, 0.6), own_loss, evaluate=False)
    return classes.judged(run, model, lambda rng: losses.score(rng, 0.6), measures.squared_error)


def accelerate_loop(run: Run) -> Measure:
    """Style tuning in an Accelerate loop with gradient accumulation."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, tokenizer = base.load().train(), words.tokenizer(decoder=True)
    rows: Any = [base.encode(tokenizer, row) for row in run.rows(chat.polite, 800)]
    loader = DataLoader(rows, 8, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-3), loader)
    for batch in run.watcher(accelerator, model, optimizer, tokenizer)(loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.unwrap_model(model).save_pretrained(OUTPUT)
    tokenizer.save_pretrained(OUTPUT)
    return chat.by_answers(run, model, chat.polite)


CASES = (loop_with_noisy_labels, loop_with_its_own_loss, loop_without_evaluation, accelerate_loop)
