from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from tests import kit

RULE = "checkpoint-incomplete"
SAVING = {"save_strategy": "steps", "save_steps": 2}


def lora(**options):
    return peft.get_peft_model(kit.model(), peft.LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.quick
def test_a_layer_unfrozen_beside_an_adapter(tmp_path):
    net = lora()
    net.base_model.model.lm_head.requires_grad_(True)
    finding = kit.stopped(built := kit.trainer(tmp_path, net, args=SAVING))
    assert (finding.rule, finding.evidence["missing"], built.state.global_step) == (RULE, ["lm_head.weight"], 2)
    reloaded = peft.PeftModel.from_pretrained(kit.model(), tmp_path / "checkpoint-2")
    assert not torch.equal(reloaded.lm_head.weight, net.lm_head.weight)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lora(modules_to_save=["lm_head"]),
        lambda: lora(use_dora=True, trainable_token_indices=[5, 6]),
        lambda: peft.get_peft_model(
            kit.model(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
        ),
        pytest.param(lambda: kit.model("gpt2"), marks=pytest.mark.quick),
        lambda: kit.model("mixtral", num_key_value_heads=2, num_local_experts=2),
        kit.PlainLM,
    ],
)
def test_whole_checkpoints_are_verified_and_quiet(tmp_path, make):
    report = kit.train(kit.trainer(tmp_path, make(), args=SAVING | {"max_steps": 2}))
    assert RULE in report.checked
    assert all("saving renamed" in finding.message for finding in report.findings)  # Mixtral's experts, rightly.


def saved_by(tmp_path, write, **settings):
    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            write(self.model, Path(output_dir))

    return kit.train(kit.trainer(tmp_path, cls=Own, args=SAVING), **settings)


def test_empty_tensors_from_custom_saving_code_are_a_warning(tmp_path):
    def write(net, folder):
        net.save_pretrained(folder, state_dict=net.state_dict() | {"lm_head.weight": torch.empty(0)})

    finding = kit.only(saved_by(tmp_path, write), RULE)
    assert (finding.severity, finding.evidence["empty"], finding.count) == ("warning", ["lm_head.weight"], 2)
    assert load_file(tmp_path / "checkpoint-2" / "model.safetensors")["lm_head.weight"].numel() == 0


@pytest.mark.parametrize("spoil", [None, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-8])])
def test_a_file_in_shards(tmp_path, spoil):
    def write(net, folder):
        net.save_pretrained(folder, max_shard_size="10KB")
        if spoil:
            spoil(next(folder.glob("model-00002*")))

    report = saved_by(tmp_path, write)
    assert RULE in report.checked
    assert ["model-00002" in finding.message for finding in report.findings if finding.rule == RULE] == [True] * bool(
        spoil
    )


def test_another_format_is_skipped(tmp_path):
    def write(net, folder):
        folder.mkdir()
        torch.save(net.state_dict(), folder / "pytorch_model.bin")

    report = saved_by(tmp_path, write)
    assert kit.loud(report) == []
    assert RULE in [entry.rule for entry in report.skipped]
