import pytest
from transformers import TrainerCallback

from tests import kit

RULE = "run-ended-early"


@pytest.mark.quick
def test_a_stream_that_is_exhausted_after_one_epoch(tmp_path):
    built = kit.trainer(
        tmp_path, data=kit.Stream(iter(kit.rows(8))), args={"accelerator_config": {"dispatch_batches": False}}
    )
    finding = kit.only(kit.train(built), RULE)
    assert finding.evidence == {"steps": 2, "planned": 4}
    assert built.state.global_step == 2
    kit.quiet(kit.train(kit.trainer(tmp_path, data=kit.Stream(kit.rows(8)))), RULE)


def test_a_length_that_is_too_large(tmp_path):
    class Overstated(kit.Stream):
        def __len__(self):
            return 16

    assert "length" in kit.only(kit.train(kit.trainer(tmp_path, data=Overstated(kit.rows(8)))), RULE).message


@pytest.mark.parametrize("flag", ["should_training_stop", "should_epoch_stop"])
def test_a_stop_that_was_asked_for(tmp_path, flag):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            setattr(control, flag, True)

    built = kit.trainer(tmp_path, callbacks=[Stop()], args={"max_steps": 8})
    kit.quiet(kit.train(built), RULE)
    assert built.state.global_step < 8
