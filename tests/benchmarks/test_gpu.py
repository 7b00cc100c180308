"""The GPU benchmark runs from end to end, and its models have the sizes that their names give."""

import pytest
import torch
import transformers as hf

from benchmarks import gpu


@pytest.mark.slow
@pytest.mark.gpu
def test_every_recipe_runs_when_it_is_tiny(capsys):
    pytest.importorskip("peft")
    gpu.main(["--tiny", "--steps", "2"])
    printed = capsys.readouterr().out
    assert all(f"{name}, unguarded:" in printed for name in gpu.RECIPES)
    assert printed.count("the guard adds:") == printed.count("the first step:") == len(gpu.RECIPES)
    assert printed.count("and +0 bytes with the guard") == len(gpu.RECIPES), printed


@pytest.mark.parametrize(("name", "billions"), list(zip(gpu.RECIPES, (0.11, 0.49, 1.24, 0.59), strict=True)))
def test_the_models_are_real_sized(name, billions):
    recipe = gpu.RECIPES[name]
    with torch.device("meta"):
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(recipe.model_type, **recipe.sizes))
    assert round(model.num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize(("arguments", "cause"), [(["gpt"], "no recipe 'gpt'"), (["--steps", "0"], "at least 2")])
def test_wrong_arguments_are_refused_with_the_cause(capsys, arguments, cause):
    with pytest.raises(SystemExit):
        gpu.main(arguments)
    assert cause in capsys.readouterr().err
