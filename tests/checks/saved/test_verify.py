"""One real run for both rules. `tests/verification/` has the many ways in which a folder can be wrong."""

import pytest
import transformers as hf

from tests import kit
from tests.verification.runs import INFERENCE, MODEL, clean, named


@pytest.mark.quick
def test_a_saved_model_a_wrong_stop_token_and_untrained_weights(tmp_path):
    built = kit.trainer(out := tmp_path / "out", processing_class=kit.tokenizer())
    kit.train(built, select=["saved"], report_dir=tmp_path / "run")
    built.save_model()
    clean(out, run=tmp_path / "run")
    hf.GenerationConfig(eos_token_id=9).save_pretrained(out)
    assert named(out, INFERENCE, run=tmp_path / "run").startswith("Generation will not stop")
    kit.model().save_pretrained(out)
    assert named(out, MODEL, run=tmp_path / "run").startswith("Not the trained weights")
