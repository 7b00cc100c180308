import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import trainguard
from tests import kit

RULE = "save-would-fail"
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}


def sampling(built):
    built.model.generation_config.temperature = 0.6


def odd_config(built):
    built.model.config.weights = torch.ones(2)


def odd_arguments(built):
    built.args.hook = lambda: None


def odd_tokenizer(built):
    built.processing_class = kit.tokenizer()
    built.processing_class.init_kwargs["extra"] = object()


def shared_layers(built):
    built.model.model.layers[1].mlp = built.model.model.layers[0].mlp


@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (sampling, "generation config"),
        (odd_config, "config"),
        (odd_arguments, "arguments"),
        (odd_tokenizer, "tokenizer"),
        (shared_layers, "weights"),
    ],
)
def test_what_fails_at_the_first_save_is_named_before_the_first_step(tmp_path, spoil, part):
    plain, guarded = (kit.trainer(tmp_path / name, args=SAVING) for name in "ab")
    spoil(plain)
    with pytest.raises((ValueError, TypeError, AttributeError, RuntimeError)):
        plain.train()
    assert plain.state.global_step == 2
    spoil(guarded)
    assert kit.only(trainguard.check(guarded), RULE).severity == "error"
    finding = kit.stopped(guarded)
    assert (finding.rule, finding.evidence["part"], guarded.state.global_step) == (RULE, part, 0)


def test_a_plain_module_with_tied_weights(tmp_path):
    net = kit.PlainLM()
    net.head.weight = net.words.weight
    with pytest.raises(RuntimeError, match="share memory"):
        kit.trainer(tmp_path, net, args=SAVING).train()
    assert "words.weight and head.weight" in kit.stopped(kit.trainer(tmp_path, net, args=SAVING)).message

    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, {name: value.clone() for name, value in self.model.state_dict().items()})

    kit.quiet(kit.train(kit.trainer(tmp_path, net, cls=Own, args=SAVING)), RULE)


def test_a_plain_module_with_a_transposed_weight(tmp_path):
    net = kit.PlainLM()
    net.head.weight.data = net.head.weight.data.t().contiguous().t()
    with pytest.raises(ValueError, match="contiguous"):
        kit.trainer(tmp_path, net, args=SAVING).train()
    assert "head.weight" in kit.stopped(kit.trainer(tmp_path, net, args=SAVING)).message


def test_a_stateful_callback_that_the_resumed_checkpoint_lacks(tmp_path):
    kit.trainer(tmp_path, args=SAVING).train()

    def resumed():
        args = SAVING | {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        return kit.trainer(tmp_path, args=args, eval_dataset=kit.rows(4, seed=1), callbacks=[EarlyStoppingCallback()])

    with pytest.raises(KeyError, match="EarlyStoppingCallback"):
        resumed().train(str(tmp_path / "checkpoint-2"))
    trainguard.attach(built := resumed())
    with pytest.raises(trainguard.TrainGuardError, match="EarlyStoppingCallback is stateful"):
        built.train(str(tmp_path / "checkpoint-2"))


@pytest.mark.quick
def test_without_a_scheduled_save_it_is_a_warning_that_the_fix_silences(tmp_path):
    sampling(built := kit.trainer(tmp_path))
    assert kit.only(kit.train(built), RULE).severity == "warning"
    built.model.generation_config.do_sample = True
    kit.quiet(kit.train(kit.trainer(tmp_path, built.model, args=SAVING)), RULE)


def test_an_adapter_does_not_save_the_generation_config(tmp_path):
    net = kit.model()
    net.generation_config.temperature = 0.6
    kit.quiet(kit.train(kit.trainer(tmp_path, get_peft_model(net, LoraConfig()), args=SAVING)), RULE)


def test_an_unwritable_folder_stops_only_a_live_run_that_saves(tmp_path):
    (tmp_path / "file").touch()

    def build(**args):
        built = kit.trainer(tmp_path, args=args)
        built.args.output_dir = str(tmp_path / "file" / "out")
        return built

    with pytest.raises(NotADirectoryError):
        build(**SAVING).train()
    assert kit.stopped(build(**SAVING)).evidence["part"] == "folder"
    assert kit.only(trainguard.check(build(**SAVING)), RULE).severity == "note"
    assert kit.only(kit.train(build()), RULE).severity == "warning"


def test_more_checkpoints_than_the_disk_holds(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    def build(**args):
        return kit.trainer(tmp_path, args=SAVING | {"max_steps": 10**14} | args, callbacks=[Stop()])

    assert kit.only(kit.train(build()), RULE).severity == "warning"
    assert kit.only(trainguard.check(build()), RULE).severity == "note"
    kit.quiet(kit.train(build(save_total_limit=2)), RULE)


def test_the_dry_run_changes_nothing(tmp_path):
    report = kit.assert_unchanged(
        lambda: kit.trainer(tmp_path, kit.model("gpt2"), args=SAVING, processing_class=kit.tokenizer())
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2"]
    kit.quiet(report, RULE)
