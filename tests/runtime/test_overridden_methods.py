"""A trainer that overrides a method, as every framework's does, is judged by what it is seen to do."""

import torch
import transformers as hf

from tests import kit

SCALED, SAVE, RESUME = "loss-scaled-by-accumulation", "save-would-fail", "checkpoint-not-resumable"
ACCUMULATE = {"gradient_accumulation_steps": 4, "max_steps": 1}
SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}


def skipped(report, rule):
    return [entry.reason for entry in report.skipped if entry.rule == rule]


def judged_and_quiet(report, rule):
    kit.quiet(report, rule)
    assert skipped(report, rule) == []


class Ignores(hf.Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class Passes(Ignores):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class DividesInItsStep(Ignores):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch) / 4
        self.accelerator.backward(loss)
        return loss.detach()


@kit.both_ways
def test_accumulation_under_a_step_that_calls_the_stock_one(tmp_path, mode):
    assert kit.loud(kit.judged(kit.trainer(tmp_path, cls=Ignores, args=ACCUMULATE), mode)) == [SCALED]
    judged_and_quiet(kit.judged(kit.trainer(tmp_path, cls=Passes, args=ACCUMULATE), mode), SCALED)
    report = kit.judged(kit.trainer(tmp_path, cls=DividesInItsStep, args=ACCUMULATE), mode)
    assert (kit.loud(report), len(skipped(report, SCALED))) == ([], 1)


class Saves(hf.Trainer):
    def _save(self, *args, **kwargs):
        super()._save(*args, **kwargs)

    def _save_checkpoint(self, *args, **kwargs):
        super()._save_checkpoint(*args, **kwargs)


class SavesWeightsOnly(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)


def with_odd_arguments(folder, cls):
    built = kit.trainer(folder, cls=cls, args=SAVING)
    built.args.hook = lambda: None
    return built


def scheduled(folder, cls, pace):
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    scheduler.pace = pace
    return kit.trainer(folder, net, cls=cls, args=SAVING, optimizers=(optimizer, scheduler))


def test_custom_saving_that_writes_a_faulty_part(tmp_path):
    assert kit.warned(with_odd_arguments(tmp_path, Saves), SAVE).evidence["part"] == "arguments"
    assert kit.loud(kit.judged(with_odd_arguments(tmp_path, Saves), "check")) == [SAVE]
    assert kit.warned(scheduled(tmp_path, Saves, lambda: None), SAVE).evidence["part"] == "scheduler"
    net = kit.PlainLM()
    net.head.weight = net.words.weight
    assert kit.warned(kit.trainer(tmp_path, net, cls=Saves, args=SAVING), SAVE).evidence["part"] == "weights"


def test_custom_saving_that_is_correct_or_leaves_the_part_out(tmp_path):
    report = kit.train(kit.trainer(tmp_path, cls=Saves, args=SAVING))
    judged_and_quiet(report, SAVE)
    judged_and_quiet(report, RESUME)
    judged_and_quiet(kit.train(with_odd_arguments(tmp_path, SavesWeightsOnly)), SAVE)


def test_custom_saving_to_a_fixed_place_is_not_tried_there(tmp_path):
    class Elsewhere(hf.Trainer):
        def save_model(self, *args, **kwargs):
            torch.save(self.model.state_dict(), kept)

    (kept := tmp_path / "kept.pt").write_text("an earlier run's")
    report = kit.judged(with_odd_arguments(tmp_path, Elsewhere), "check")
    assert (kit.loud(report), kept.read_text()) == ([], "an earlier run's")
    assert "writes to" in skipped(report, SAVE)[0]


class Pace:
    pass


def test_the_files_of_custom_saving_are_compared_with_the_code_that_resumes(tmp_path):
    class Resumes(Saves):
        def _load_optimizer_and_scheduler(self, checkpoint):
            with torch.serialization.safe_globals([Pace]):
                super()._load_optimizer_and_scheduler(checkpoint)

    assert kit.only(kit.train(scheduled(tmp_path, Saves, Pace())), RESUME).location == "scheduler.pt"
    report = kit.train(scheduled(tmp_path, Resumes, Pace()))
    assert (kit.loud(report), len(skipped(report, RESUME))) == ([], 1)
    judged_and_quiet(kit.train(scheduled(tmp_path, Resumes, 1.0)), RESUME)
