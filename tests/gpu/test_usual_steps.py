"""A usual step reads from the device once, and a device that is lost in one is explained with that step's rows."""

import pytest
import transformers as hf

from tests import emulated_cuda, kit
from tests.gpu import devices
from tests.gpu.test_own_loss import device  # noqa: F401
from tests.runtime.test_usual_steps import AT, build, is_due, taken  # noqa: F401

pytestmark = pytest.mark.gpu


def test_a_usual_step_makes_one_sync(tmp_path, taken):  # noqa: F811
    def measured(train):
        built, counts = build(tmp_path, use_cpu=False), []

        class Count(hf.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                counts.append(syncs())

        built.add_callback(Count())
        with devices.counting_syncs() as syncs:
            train(built)
        return counts[AT + 4] - counts[AT - 1], kit.outcome(built)

    (plain, expected), (guarded, outcome) = measured(hf.Trainer.train), measured(kit.train)
    assert set(range(AT, AT + 6)) <= set(taken)
    assert guarded - plain == 5
    assert outcome == expected


@pytest.mark.parametrize("before", ["floating_point_ops", "compute_loss_context_manager"])
def test_a_device_that_is_lost_in_a_usual_step(tmp_path, taken, device, before):  # noqa: F811
    built = build(tmp_path, use_cpu=False)
    original = getattr(built, before)

    def lose(*args):
        emulated_cuda.state().asserted |= is_due(built)
        return original(*args)

    setattr(built, before, lose)
    finding = kit.stopped(built)
    assert taken[-1] == AT
    assert (finding.rule, finding.step, finding.rows) == ("forward-failed", AT, (2 * AT - 2, 2 * AT - 1))
