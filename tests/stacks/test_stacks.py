"""Quantisation, compiled kernels and device maps, on the CPU where it has them and on a GPU: `make test-gpu`."""

import importlib
import warnings

import pytest
import torch
import transformers as hf

from tests import kit

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = pytest.mark.parametrize("device", ["cpu", ON_GPU])
WIDE = {"hidden_size": 64, "intermediate_size": 128, "attention_dropout": 0.0}
QUANTISED = {
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16},
    "8-bit": {"load_in_8bit": True},
}


@pytest.fixture(autouse=True)
def _quiet(deterministic):
    with warnings.catch_warnings(action="ignore"):
        yield


def trainer(folder, device, net, data=None, **args):
    """It evaluates and saves, so that the guard tries both in its dry runs."""
    args |= {"use_cpu": device == "cpu", "eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps"}
    rows = kit.rows(16, 16, 16) if data is None else data
    return kit.trainer(folder / "run", net, rows, eval_dataset=kit.rows(4, 16, 16, seed=3), args=args)


def random_states():
    return [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_available() else []


def assert_left_alone(build):
    """The random base model passes for a pretrained one, so its first loss may be at chance."""
    plain = build()
    plain.train()
    expected = kit.outcome(plain), random_states()
    guarded = build()
    report = kit.train(guarded, ignore=["first-loss-at-chance"])
    assert (kit.outcome(guarded), random_states()) == expected
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert report.coverage.batches == 5  # Four steps, and the evaluation.
    return report


def assert_names_the_bad_row(built):
    finding = kit.stopped(built)
    assert (finding.rule, finding.rows) == ("token-id-out-of-range", (11,))
    assert torch.ones(2, device=built.args.device).sum().item() == 2  # No kernel has spoilt the device's context.


@pytest.fixture
def quantised(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    # Training on a CPU otherwise dequantises, past the operator that a GPU runs.
    functions = importlib.import_module("bitsandbytes.autograd._functions")
    monkeypatch.setattr(functions, "MatMul8bitFp", functions.MatMul8bitLt)
    base = kit.model(**WIDE)
    base.model.layers[0].input_layernorm.weight.data[3] = 20  # An outlier, as every large model has.
    base.save_pretrained(tmp_path / "base")

    def load(kind, device):
        config = hf.BitsAndBytesConfig(**QUANTISED[kind])
        net = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map=device)
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(net), lora)

    return load


@DEVICES
@pytest.mark.parametrize(("kind", "optim"), [("4-bit", "adamw_bnb_8bit"), ("8-bit", "adamw_torch")])
def test_quantised_lora(tmp_path, quantised, device, kind, optim):
    assert_left_alone(lambda: trainer(tmp_path, device, quantised(kind, device), optim=optim))
    assert_names_the_bad_row(trainer(tmp_path, device, quantised(kind, device), kit.bad_rows(16, 16, 16), optim=optim))


@DEVICES
def test_a_device_map(tmp_path, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the map would choose the GPU")
    kit.model(**WIDE, attn_implementation="eager").save_pretrained(tmp_path / "base")

    def build(data=None):
        net = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="auto", attn_implementation="eager")
        return trainer(tmp_path, device, net, data)

    assert_left_alone(build)
    assert_names_the_bad_row(build(kit.bad_rows(16, 16, 16)))


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that is compiled from now on, whether its sizes are symbolic. Inductor is left out."""
    made, compile_ = [], torch.compile

    def backend(graph, inputs):
        made.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    monkeypatch.setattr(torch, "compile", lambda code=None, **options: compile_(code, **{"backend": backend} | options))
    yield made
    torch.compiler.reset()


def assert_same_graphs(build, graphs):
    starts = []

    def afresh():
        torch.compiler.reset()
        starts.append(len(graphs))
        return build()

    assert_left_alone(afresh)
    assert graphs[: starts[1]] == graphs[starts[1] :] != []


@kit.needs_transformers_5
@DEVICES
def test_flex_attention(tmp_path, monkeypatch, graphs, device):
    wrapper = importlib.import_module("transformers.integrations.flex_attention").WrappedFlexAttention

    def build():
        monkeypatch.setattr(wrapper, "_instance", None)
        net = kit.model(**WIDE, use_cache=False, attn_implementation="flex_attention")
        net.model.requires_grad_(device != "cpu")  # It has no backward pass on a CPU.
        return trainer(tmp_path, device, net)

    assert_same_graphs(build, graphs)


@DEVICES
def test_a_compiled_function(tmp_path, graphs, device):
    def build():
        net = kit.model(**WIDE, attn_implementation="eager")
        activation = torch.compile(lambda x: torch.nn.functional.silu(x.flatten(0, 1)).view(x.shape))
        for layer in net.model.layers:
            layer.mlp.act_fn.forward = activation
        return trainer(tmp_path, device, net)

    assert_same_graphs(build, graphs)
