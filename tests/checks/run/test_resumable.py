import shutil

import pytest
import torch
import transformers as hf

from tests import kit

RULE = "checkpoint-not-resumable"
SAVES = {"save_strategy": "steps", "save_steps": 2}


def test_an_adapter_that_was_added_to_a_plain_model(tmp_path):
    peft = pytest.importorskip("peft")

    def job(**args):
        (net := kit.model()).add_adapter(peft.LoraConfig(task_type="CAUSAL_LM"))
        return kit.trainer(tmp_path, net, args=SAVES | args)

    assert "get_peft_model" in kit.only(kit.train(job()), RULE).fix
    resuming = job(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert "checkpoint-not-resumable" in kit.loud(kit.judged(resuming, "check"))
    callback = kit.guard(again := job())
    with pytest.raises(ValueError, match="checkpoint"):
        again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert kit.loud(callback.report) == ["checkpoint-not-resumable"]
    report = kit.train(job(save_only_model=True))
    assert kit.loud(report) == [] and RULE in [entry.rule for entry in report.not_applicable]


@pytest.mark.quick
def test_a_peft_model_can_be_resumed(tmp_path):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(kit.model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    kit.quiet(kit.train(kit.trainer(tmp_path, wrapped, args=SAVES)), RULE)


class Pace:
    pass


@pytest.mark.quick
def test_a_scheduler_whose_state_will_not_be_unpickled(tmp_path):
    def job():
        net = kit.model()
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
        scheduler.pace = Pace()
        return kit.trainer(tmp_path, net, args=SAVES, optimizers=(optimizer, scheduler))

    assert kit.only(kit.train(job()), RULE).location == "scheduler.pt"
    with pytest.raises(Exception, match="Weights only load failed"):
        job().train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize(("finished", "steps", "fires"), [(False, 4, True), (True, 4, False), (False, 6, False)])
def test_a_restart_from_the_weights_alone(tmp_path, finished, steps, fires):
    kit.trainer(tmp_path / "first", args=SAVES).train()
    if not finished:
        shutil.rmtree(tmp_path / "first" / "checkpoint-4")
    net = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "first" / "checkpoint-2")
    report = kit.train(kit.trainer(tmp_path / "second", net, args={"max_steps": steps}))
    assert kit.loud(report) == ["resume-mismatch"] * fires
    assert ("resume-mismatch" in [entry.rule for entry in report.not_applicable]) is not fires


def test_the_same_job_again_from_its_start_is_no_restart(tmp_path):
    stops = kit.AfterFirstStep(lambda: vars(first.control).update(should_save=True, should_training_stop=True))
    (first := kit.trainer(tmp_path, callbacks=[stops])).train()
    assert (tmp_path / "checkpoint-1").is_dir()
    report = kit.train(kit.trainer(tmp_path))
    assert kit.loud(report) == [] and "resume-mismatch" in [entry.rule for entry in report.not_applicable]
