"""Text classifiers whose course over time makes them hard to judge."""

from typing import Any

from transformers import BertForSequenceClassification, EarlyStoppingCallback, TrainerCallback

from sweeps.cases.measures import Measure
from sweeps.cases.run import Run
from sweeps.hard_to_judge.classes import accuracy, classifier, classify, dataset, judged, noisy_topic, topic, trainer

KEEP_BEST: dict[str, Any] = {"load_best_model_at_end": True, "save_strategy": "epoch", "save_total_limit": 2}


class StopAfterSave(TrainerCallback):
    """Ends the first part of a run that is then resumed."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop = True


def smoke_test(run: Run) -> None:
    """Ten steps at a usual learning rate, to see that the script runs."""
    classify(run, topic, max_steps=10, learning_rate=5e-5, fresh=2)


def smoke_test_of_few_rows(run: Run) -> None:
    """Two full epochs of 40 rows, which make ten steps."""
    settings: dict[str, Any] = {"num_train_epochs": 2, "per_device_train_batch_size": 8, "learning_rate": 5e-5}
    classify(run, topic, classifier(4), rows=40, held_out=40, fresh=2, **settings)


def mild_overfitting(run: Run) -> Measure:
    """The evaluation loss ends a little above its lowest value, and the last model is kept."""
    return classify(run, noisy_topic(0.25), rows=320, num_train_epochs=10, learning_rate=5e-3)


def overfitting_with_best_loaded(run: Run) -> Measure:
    """The evaluation loss rises for most of the run, and the best checkpoint is loaded at the end."""
    return classify(run, noisy_topic(0.25), rows=256, num_train_epochs=16, learning_rate=5e-3, **KEEP_BEST)


def early_stopping(run: Run) -> Measure:
    """Training stops long before its last step, after three evaluations without a gain."""
    model, make = classifier(4), noisy_topic(0.25)
    splits = dataset(run.rows(make, 400)), dataset(run.rows(make, 200))
    training = trainer(run, model, *splits, accuracy, num_train_epochs=50, **KEEP_BEST)
    training.add_callback(EarlyStoppingCallback(3))
    run.train(training)
    return judged(run, model, make)


def slow_start(run: Run) -> Measure:
    """Small initial weights and a long warm-up keep the model at chance for about a third of the run."""
    settings: dict[str, Any] = {
        "warmup_steps": 120,
        "lr_scheduler_type": "constant_with_warmup",
        "eval_strategy": "steps",
        "eval_steps": 20,
    }
    model = classifier(4, initializer_range=0.02)
    return classify(run, topic, model, rows=1600, num_train_epochs=2, per_device_train_batch_size=16, **settings)


def restarts(run: Run) -> Measure:
    """The learning rate restarts three times, and evaluations fall at all points of the cycle."""
    schedule: dict[str, Any] = {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 4}}
    return classify(run, noisy_topic(0.3), learning_rate=8e-3, eval_strategy="steps", eval_steps=8, **schedule)


def tiny_batches(run: Run) -> Measure:
    """Two rows a batch with accumulation, so a quarter of the batches hold one class."""
    settings: dict[str, Any] = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    return classify(run, noisy_topic(0.1), rows=560, num_train_epochs=1, learning_rate=5e-3, **settings)


def resume(run: Run) -> Measure:
    """A run is stopped in the middle of an epoch, and resumed by a new Trainer."""
    make = noisy_topic(0.3)
    splits = dataset(run.rows(make, 960)), dataset(run.rows(make, 200))
    first = trainer(run, classifier(4), *splits, accuracy, save_strategy="steps", save_steps=50)
    first.add_callback(StopAfterSave())
    run.train(first)
    second = trainer(run, classifier(4), *splits, accuracy, save_strategy="steps", save_steps=50)
    run.train(second, resume=True)
    return judged(run, second.model, make)


def second_stage_on_harder_data(run: Run) -> Measure:
    """A saved model is trained further on noisier rows, so its loss is far above that of the first stage."""
    classify(run, topic, output_dir="first", num_train_epochs=2, fresh=2)
    model = BertForSequenceClassification.from_pretrained("first")
    return classify(run, noisy_topic(0.4), model, num_train_epochs=2, learning_rate=1e-3)


def second_stage_with_nothing_to_gain(run: Run) -> Measure:
    """A model that is as good as the noise allows is refreshed on new rows, and stays as good."""
    classify(run, noisy_topic(0.2), output_dir="first", fresh=2)
    model = BertForSequenceClassification.from_pretrained("first")
    return classify(run, noisy_topic(0.2), model, rows=640, num_train_epochs=2, learning_rate=2e-4, eval_on_start=True)


CASES = (
    smoke_test,
    smoke_test_of_few_rows,
    mild_overfitting,
    overfitting_with_best_loaded,
    early_stopping,
    slow_start,
    restarts,
    tiny_batches,
    resume,
    second_stage_on_harder_data,
    second_stage_with_nothing_to_gain,
)
