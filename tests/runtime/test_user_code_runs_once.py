"""In the training process, the user's code is called as often as it would be unguarded, and its state moves alike."""

import functools
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import kit

PARTS = ("dataset", "collator", "module", "loss", "metrics")


def build(folder, touch, *, own_model=False, aliased=False, **args):
    """A run that trains, evaluates and saves. Each of its `PARTS` calls `touch(part, self)` and uses the number."""

    class Rows(torch.utils.data.Dataset):
        rows = kit.rows(12, 8, 8)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[(index + touch("dataset", self)) % len(self.rows)]

    class Collator:
        def __call__(self, rows):
            batch = kit.collate(rows)
            batch["input_ids"][:, 0] = 5 + touch("collator", self) % 50
            return {**batch, "labels": batch["input_ids"]} if aliased else batch

    class Scale(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, hidden):
            return self.inner(hidden) * (1 + touch("module", self) % 7 / 100)

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, num_items_in_batch=num_items_in_batch) if not own_model else model(**inputs)
            loss = outputs["loss"] * (1 + touch("loss", self) % 7 / 100)
            return (loss, outputs) if return_outputs else loss

    class Metrics:
        def __call__(self, prediction):
            return {"score": touch("metrics", self)}

    net = kit.PlainLM() if own_model else kit.model()
    holder, name = (net, "mixer") if own_model else (net.model, "norm")
    setattr(holder, name, Scale(getattr(holder, name)))
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    return kit.trainer(
        folder, net, Rows(), Collator(), cls=Own, args=schedule | args, eval_dataset=Rows(), compute_metrics=Metrics()
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"own_model": True},
        {"aliased": True},
        {"gradient_accumulation_steps": 2, "metric_for_best_model": "score", "load_best_model_at_end": True},
    ],
    ids=str,
)
def test_the_calls_are_as_many_as_without_the_guard(tmp_path, options):
    def run(folder, train):
        calls = Counter()
        built = build(folder, lambda part, _: calls.update([part]) or 0, **options)
        report = train(built)
        built.evaluate()
        built.save_model()
        return calls, report

    expected, _ = run(tmp_path / "plain", hf.Trainer.train)
    calls, report = run(tmp_path / "guarded", kit.train)
    assert calls == expected
    assert set(calls) == set(PARTS)
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert not {"eval-would-fail", "save-would-fail", "label-shift"} & {entry.rule for entry in report.skipped}


def counter():
    return itertools.count().__next__


def python_generator():
    return (value * value for value in itertools.count()).__next__


def torch_generator():
    generator = torch.Generator().manual_seed(1)
    return lambda: int(torch.randint(100, (), generator=generator))


def numpy_generator():
    generator = np.random.default_rng(1)
    return lambda: int(generator.integers(100))


def global_generators():
    return lambda: random.randrange(100) + int(np.random.randint(100)) + int(torch.randint(100, ()))


def moving_average():
    average = torch.zeros(())
    return lambda: int(average.mul_(0.9).add_(7))


def shared_tensor():
    count = torch.zeros(()).share_memory_()
    return lambda: int(count.add_(1))


def cache():
    seen = functools.cache(lambda key: key)
    return lambda: seen(seen.cache_info().currsize)


STATES = [counter, python_generator, torch_generator, numpy_generator, global_generators, moving_average]
STATES += [shared_tensor, cache]
PLACES = {
    "instance": lambda owner, outside: vars(owner),
    "nested": lambda owner, outside: vars(owner).setdefault("parts", [({},)])[0][0],
    "closure": lambda owner, outside: outside,
    "function attribute": lambda owner, outside: vars(getattr(type(owner), "compute_loss", outside["function"])),
}
PIECES = st.lists(
    st.tuples(st.sampled_from(PARTS), st.sampled_from(STATES), st.sampled_from(sorted(PLACES)), st.booleans()),
    min_size=2,
    max_size=8,
)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(pieces=PIECES, own_model=st.booleans(), accumulation=st.integers(1, 2))
def test_the_state_of_user_code_changes_as_without_the_guard(tmp_path_factory, pieces, own_model, accumulation):
    def run(train):
        outside, drawn = {"function": lambda: None}, []
        made_early = {index: state() for index, (_, state, _, lazy) in enumerate(pieces) if not lazy}

        def touch(part, owner):
            total = 0
            for index, (its_part, state, place, _) in enumerate(pieces):
                if its_part == part:
                    holder, key = PLACES[place](owner, outside), f"state{index}"
                    if key not in holder:
                        holder[key] = made_early.get(index) or state()
                    total += holder[key]()
            drawn.append((part, total))
            return total

        built = build(
            tmp_path_factory.mktemp("run"), touch, own_model=own_model, gradient_accumulation_steps=accumulation
        )
        report = train(built)
        return (kit.outcome(built), drawn), report

    outcome, report = run(kit.train)
    assert outcome == run(hf.Trainer.train)[0]
    assert (report.verdict, report.coverage.batches > 0) == ("pass", True)
