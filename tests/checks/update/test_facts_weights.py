"""The rules about loading, freezing and updating weights, on hand-built facts."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.update.facts.adapters import AdapterTargets, FrozenTokens, TiedWeights
from trainguard.checks.update.facts.loading import FrozenRandom, InitialAdapter, Loading, NestedAdapters, NeverLoaded
from trainguard.checks.update.facts.trainable import AllFrozen, DetachedLoss, OptimizerCoverage, UnregisteredParameters
from trainguard.checks.update.facts.weights import GradientReach, IdleParameter, Movement, Movements, RoundedMovements
from trainguard.core.facts.setup import Hyperparameters, ModelFacts, Setup

ADAPTED = Setup(hyperparameters=Hyperparameters(adapter=True))
STOCK = Setup(ModelFacts(stock=True, library=True))
CUSTOM = Setup(custom_loss="train.py:41", custom_update="train.py:41")

NOT_UPDATING = "weights-not-updating"


def reach(count, size=100, ran=True, **fields):
    idle = tuple(IdleParameter(f"model.layers.{i}.mlp.up_proj.weight", size, ran) for i in range(count))
    return GradientReach(16, 10_000, idle, **fields)


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (reach(5, 200), "warning", "Part of the model is not learning: 5 parameters (10% of"),
        (reach(5, 199), "note", "Some trainable parameters seem unused: 5"),
        (reach(4, 2000), "note", "Some trainable parameters seem unused: 4"),
        (reach(5, idle_layers=("model.layers.0",)), "warning", "Part of the model is not learning: 5 parameters"),
        (reach(4, idle_layers=("model.layers.3",)), "note", "Some trainable parameters seem unused: 4"),
        (
            reach(1, detached_blocks=("model.layers.0",)),
            "warning",
            "Part of the model is not learning: the parameters of model.layers.0",
        ),
        (reach(9, 1000, ran=False), "note", "Some trainable parameters seem unused: 9"),
        (reach(10, 1000, ran=False), "warning", "The loss is computed by another model or copy"),
        (reach(0, all_zero=True), "warning", "The model is not learning: every gradient has been exactly zero"),
    ],
)
def test_parameters_without_gradients(fact, severity, said):
    finding = found(NOT_UPDATING, fact)
    assert (finding.severity, finding.message.startswith(said)) == (severity, True)


def test_gradients_that_reach_everything():
    assert_quiet(NOT_UPDATING, reach(0))


def test_weights_that_have_gradients_and_do_not_change():
    def movements(size, samples):
        unchanged = Movement("model.embed_tokens.weight", size, "float32", samples, 0)
        return Movements((unchanged, Movement("lm_head.weight", 1000, "float32", 192, 192)), 1e-12)

    assert found(NOT_UPDATING, movements(1001, 32)).message.startswith("Optimizer steps do not change the weights")
    assert_quiet(NOT_UPDATING, movements(1000, 32))
    assert_quiet(NOT_UPDATING, movements(1001, 31))


def test_updates_that_are_lost_to_rounding():
    def rounded(samples, moved):
        return RoundedMovements((Movement("model.norm.weight", 4096, "bfloat16", samples, moved),), 1e-5)

    rule = "low-precision-updates-lost"
    assert found(rule, rounded(100, 49)).message.startswith("About 51% of the weight updates are lost to rounding")
    assert_quiet(rule, rounded(100, 50))
    assert_quiet(rule, rounded(99, 0))


@pytest.mark.parametrize(
    ("fact", "setup", "severity", "said", "fix"),
    [
        (AllFrozen(291), STOCK, "error", "none of the model's 291 parameters", "requires_grad_(True)"),
        (AllFrozen(419, ("default",)), STOCK, "error", "'default' is in inference mode", "is_trainable=True"),
        (AllFrozen(419, adapter=True), STOCK, "error", "frozen after it was added", "before adding the adapter"),
        (AllFrozen(291), CUSTOM, "warning", "Nothing is trainable", "requires_grad_(True)"),
        (AllFrozen(291, backward_fails=True), CUSTOM, "error", "Nothing is trainable", "requires_grad_(True)"),
        (DetachedLoss(128, False, False), CUSTOM, "error", "the backward pass fails", "no detach()"),
        (DetachedLoss(128, False, True), STOCK, "error", "the backward pass fails", "enable_input_require_grads"),
        (DetachedLoss(128, True, False), STOCK, "error", "without learning anything", "no detach()"),
        (DetachedLoss(128, True, False), CUSTOM, "warning", "without learning anything", "no detach()"),
    ],
)
def test_nothing_is_trainable(fact, setup, severity, said, fix):
    finding = found("nothing-trainable", fact, setup=setup)
    assert (finding.severity, said in finding.message, fix in finding.fix) == (severity, True, True)


MISSES = "optimizer-misses-parameters"
HEAD = OptimizerCoverage(("classifier.weight", "classifier.bias"), 1538, 201, 109_483_778)
ALL = replace(HEAD, trainable=2, trainable_values=1538)


@pytest.mark.parametrize(
    ("fact", "setup", "severity", "said"),
    [
        (HEAD, STOCK, "warning", "The optimizer lacks 2 of the 201 trainable parameters"),
        (ALL, STOCK, "error", "The optimizer holds none of the 2 trainable parameters"),
        (ALL, CUSTOM, "warning", "holds none"),
        (replace(ALL, foreign=2), STOCK, "error", "It holds 2 other parameters"),
        (replace(ALL, foreign=2, trains_others=True), STOCK, "warning", "It holds 2 other parameters"),
        (UnregisteredParameters(("Linear (3, 768)", "Linear (3,)"), 4), CUSTOM, "warning", "not registered"),
    ],
)
def test_parameters_that_the_optimizer_lacks(fact, setup, severity, said):
    finding = found(MISSES, fact, setup=setup)
    assert (finding.severity, said in finding.message) == (severity, True)


def test_an_optimizer_that_has_every_parameter():
    assert_quiet(MISSES, OptimizerCoverage())


NOT_LOADED = "weights-not-loaded"


def test_a_model_that_is_mostly_not_loaded():
    def loading(matrices, elements):
        names = tuple(f"encoder.layer.{i}.output.dense.weight" for i in range(matrices))
        return Loading("google-bert/bert-base-uncased", 1000, names, elements)

    assert found(NOT_LOADED, loading(8, 1050)).message.startswith("Most of the model is randomly initialised")
    assert_quiet(NOT_LOADED, loading(7, 9000))
    assert_quiet(NOT_LOADED, loading(8, 1000))


@pytest.mark.parametrize(
    ("classes", "frozen", "severity"), [(2, False, "warning"), (None, True, "warning"), (None, False, "note")]
)
def test_a_model_that_is_built_from_a_config(classes, frozen, severity):
    setup = Setup(ModelFacts(tokens=SimpleNamespace(rows=30522), classes=classes))
    finding = found(NOT_LOADED, NeverLoaded("google-bert/bert-base-uncased", frozen), setup=setup)
    assert finding.message.startswith("The model is randomly initialised" + " and frozen" * frozen)
    assert finding.severity == severity


def test_a_model_without_tokens_may_be_trained_from_a_config():
    assert_quiet(NOT_LOADED, NeverLoaded("google/vit-base-patch16-224", False))


@pytest.mark.parametrize(("unsaved", "fix"), [(False, "requires_grad_(True)"), (True, "['pooler.dense'] to")])
def test_random_weights_that_are_frozen(unsaved, fix):
    finding = found("random-weights-frozen", FrozenRandom(("pooler.dense.weight",), unsaved))
    assert finding.message.startswith("Random weights are frozen")
    assert (fix in finding.fix, "does not save them" in finding.message) == (True, unsaved)
    assert_quiet("random-weights-frozen", FrozenRandom((), unsaved))


def test_an_adapter_that_is_not_loaded_or_is_nested():
    rule = "adapter-not-loaded"
    assert "'default' were not loaded" in found(rule, InitialAdapter("default", 64, 64), setup=ADAPTED).message
    assert "wrapped in a PeftModel twice" in found(rule, NestedAdapters(2), setup=ADAPTED).message
    assert_quiet(rule, InitialAdapter("default", 63, 64), NestedAdapters(1), setup=ADAPTED)


@pytest.mark.parametrize("rule", ["adapter-not-loaded", "lora-target-unmatched"])
def test_the_adapter_rules_need_an_adapter(rule):
    assert [entry.reason for entry in judge(rule).not_applicable] == ["the model has no adapter"]


def test_targets_that_match_no_module():
    targets = AdapterTargets("default", ("fc1", "v_prj"), ("q_proj",), ("lm_head", "q_proj", "v_proj"))
    finding = found("lora-target-unmatched", targets, setup=ADAPTED)
    assert finding.message.endswith("get no adapter: 'fc1', 'v_prj' (did you mean 'v_proj'?)")
    assert_quiet("lora-target-unmatched", AdapterTargets("default"), setup=ADAPTED)


@pytest.mark.parametrize(
    ("sign", "adapters", "said"),
    [
        ("resized", True, "added after the checkpoint"),
        ("mean", False, "still the mean"),
        ("zero", True, "still zero"),
        ("shared", True, "another added token"),
        ("spare", True, "unused rows"),
    ],
)
def test_new_tokens_in_a_frozen_embedding(sign, adapters, said):
    setup = Setup(tokenizer=SimpleNamespace(token={32000: "<tool_call>"}.get) if adapters else None)
    finding = found("new-tokens-frozen", FrozenTokens("model.embed_tokens", ((32000, sign),), adapters), setup=setup)
    assert finding.message.startswith("The model cannot learn tokens") and said in finding.message
    assert ("<tool_call>" in finding.message, "trainable_token_indices=[32000]" in finding.fix) == (adapters, adapters)


def test_a_frozen_embedding_without_new_tokens():
    assert_quiet("new-tokens-frozen", FrozenTokens())


@pytest.mark.parametrize(
    ("broken_by", "survives", "severity", "said"),
    [
        ("adapter", False, "warning", "Merging the adapter will change the model's output"),
        ("shared adapter", False, "note", "Merging may add the adapter to the same matrix twice"),
        ("saved copy", False, "warning", "Loading the merged model will overwrite"),
        ("copy", False, "warning", "Loading the saved model will overwrite"),
        ("copy", True, "note", "The next call of tie_weights() will overwrite"),
        ("saved copy", True, None, None),
        (None, False, None, None),
    ],
)
def test_tied_weights(broken_by, survives, severity, said):
    tie = TiedWeights("model.embed_tokens", "lm_head", broken_by, ("lm_head",), survives)
    if severity is None:
        assert_quiet("tied-weights-broken", tie)
    else:
        finding = found("tied-weights-broken", tie)
        assert (finding.severity, finding.message.startswith(said)) == (severity, True)
