"""A run on two real FSDP ranks is verified by the weights that rank 0 held, and by its outputs."""

import pytest

from tests import kit
from tests.distributed.launch import launch
from tests.verification.runs import clean, named

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.slow


@pytest.fixture
def tmp_path():
    """These tests stay in the working directory in which the ranks left their records."""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    result = launch("tests/verification/sharded_ranks.py", folder := tmp_path_factory.mktemp("sharded"))
    assert result.returncode == 0, result.stdout
    return folder


@pytest.mark.parametrize(("name", "tensors"), [("fsdp2", 21), ("fsdp1", 11), ("flat", 11)])
def test_a_sharded_run(runs, name, tensors):
    folder = runs / name
    config = kit.model().config
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    kit.tokenizer().save_pretrained(folder)
    text = repr(clean(folder))
    assert f"checked {tensors} tensors" in text
    kit.model().save_pretrained(folder)
    assert f"{tensors} of {tensors} trained tensors differ" in named(folder)


@pytest.mark.parametrize("name", ["trainer", "trainer/checkpoint-2"])
def test_what_a_sharded_trainer_saves(runs, name):
    assert "checked 21 tensors" in repr(clean(runs / name))
