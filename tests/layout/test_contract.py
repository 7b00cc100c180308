import pickle

import pytest
import torch

from trainguard import TrainGuardError
from trainguard.layout import contract

ROPE = {"tokens": "B N H D", "positions": "B N 2"}
TOKENS, POSITIONS = torch.ones(2, 3, 4, 8), torch.ones(2, 3, 2, dtype=torch.long)


def first(tokens, positions=None, scale=1):
    return tokens * scale


def raised(kernel, *args, **kwargs):
    with pytest.raises(TrainGuardError) as caught:
        kernel(*args, **kwargs)
    (finding,) = caught.value.findings
    return finding


@pytest.mark.parametrize(
    ("tokens", "positions", "words"),
    [
        (TOKENS.flatten(2), POSITIONS, "tokens has 3 dimensions, not 4"),
        (TOKENS, POSITIONS[:, :2], "positions has size 2 in dimension 1, where N is 3"),
        (TOKENS, POSITIONS[..., :1], "size 1 in dimension 2, not 2"),
        (TOKENS, POSITIONS.int(), "torch.int32, not torch.int64"),
        (TOKENS, POSITIONS.to("meta"), "positions is on meta and tokens on cpu"),
        (TOKENS[..., ::2], POSITIONS, "tokens is not contiguous"),
        (TOKENS.to_sparse(), POSITIONS, "sparse"),
        (TOKENS, [1, 2], "not a tensor"),
    ],
)
def test_an_invalid_argument_never_reaches_the_kernel(tokens, positions, words):
    kernel = contract(pytest.fail, inputs=ROPE, contiguous=["tokens"], dtypes={"positions": torch.long})
    for finding in (raised(kernel, tokens, positions), raised(kernel, positions=positions, tokens=tokens)):
        assert finding.rule == "kernel-contract" and words in finding.message
        assert "test_contract.py:" in finding.location


@pytest.mark.parametrize(
    ("specs", "good", "bad"),
    [
        (["*b D", "*b"], [(2, 3, 4), (2, 3)], [(2, 3, 4), (3,)]),
        (["... D", "D"], [(4,), (4,)], [(), (4,)]),
        (["B N", "#B N"], [(2, 3), (1, 3)], [(2, 3), (3, 3)]),
        (["*b", "*#b"], [(2, 3), (3,)], [(1, 3), (2, 3)]),
        (["*#b", "*#b"], [(2, 1), (3,)], [(2, 2), (3,)]),
        (["_ _n _n", ""], [(1, 2, 3), ()], [(1, 2, 3), (1,)]),
        (["D/2", "D"], [(2,), (4,)], [(2,), (5,)]),
        (["H D", "H*D+1"], [(2, 3), (7,)], [(2, 3), (6,)]),
        (["rows=2 N N", None], [(2, 3, 3), (9,)], [(2, 3, 4), (9,)]),
    ],
)
def test_the_axis_syntax(specs, good, bad):
    kernel = contract(lambda a, b: "ran", inputs=dict(zip("ab", specs, strict=True)))
    assert kernel(*map(torch.ones, good)) == "ran"
    assert raised(kernel, *map(torch.ones, bad)).rule == "kernel-contract"


def test_a_formula_may_use_an_argument():
    kernel = contract(lambda size: torch.ones(3), inputs={"size": None}, output="{size}+1")
    kernel(2)
    assert raised(kernel, 3).evidence["declared"] == [4]


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"inputs": {"x": "B, N"}}, "commas"),
        ({"inputs": {"x": "*a ..."}}, "more than one"),
        ({"inputs": {"x": "print(1)"}}, "a formula may contain"),
        ({"inputs": {"x": "N+1"}}, "no input defines"),
        ({"inputs": {"x": "(" * 999}}, "longer than"),
        ({"inputs": {"x": 4}}, "must be a string"),
        ({"inputs": ["x"]}, "must map"),
        ({"inputs": {"x": "N"}, "contiguous": ["y"]}, "not one of the inputs"),
        ({"inputs": {"x": "N"}, "dtypes": {"x": "float"}}, "torch dtypes"),
    ],
)
def test_a_bad_contract_is_refused_at_once(terms, words):
    with pytest.raises((TypeError, ValueError), match=words):
        contract(first, **terms)


def test_further_and_absent_arguments_pass_and_the_wrapper_pickles():
    kernel = pickle.loads(pickle.dumps(contract(first, inputs=ROPE, output="B N H D")))
    assert torch.equal(kernel(TOKENS, None, 2), kernel(TOKENS, scale=2))
    assert kernel.__name__ == "first"


def test_strides_become_canonical_without_a_copy():
    odd = torch.tensor([1 + 2j]).real
    seen = contract(lambda x: x, inputs={"x": None}, contiguous="x")(odd)
    assert (odd.stride(), seen.stride(), seen.data_ptr()) == ((2,), (1,), odd.data_ptr())


@pytest.mark.parametrize(
    ("output", "declared"),
    [("B N H*D", [2, 3, 32]), ("B H N D", [2, 4, 3, 8]), ("... N", [2, 3, 4, 3]), ("B K K D", [2, 3, 3, 8])],
)
def test_a_wrong_output_is_a_declared_shape_mismatch(output, declared):
    finding = raised(contract(first, inputs=ROPE, output=output), TOKENS, POSITIONS)
    assert (finding.rule, finding.evidence["declared"]) == ("declared-shape-mismatch", declared)


def test_outputs_may_be_several_and_of_free_size():
    contract(lambda x: (x.nonzero(), 1), inputs={"x": "N"}, output=("K 1", None))(torch.ones(3))
    assert "1 results, not 2" in raised(contract(first, inputs={}, output=("N", "N")), TOKENS).message


def test_the_reference_runs_once_on_copies_and_draws_no_random_number():
    calls = []

    def reference(tokens):
        calls.append(torch.rand(()))
        return tokens.mul_(2)

    kernel = contract(lambda tokens: tokens * 2, inputs={"tokens": "..."}, reference=reference)
    state = torch.get_rng_state()
    assert kernel(TOKENS).sum() == kernel(TOKENS).sum() == 2 * TOKENS.numel()
    assert len(calls) == 1 and torch.equal(state, torch.get_rng_state())
    assert raised(contract(first, inputs={}, reference=reference), TOKENS).rule == "kernel-contract"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_is_no_difference(dtype):
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    contract(torch.matmul, inputs={"a": "I K", "b": "K J"}, reference=lambda a, b: a.double() @ b.double())(a, b)


def test_python_code_keeps_its_own_exception():
    def kernel(tokens):
        raise ValueError("tokens must have 4 dimensions")

    with pytest.raises(ValueError):
        contract(kernel, inputs=ROPE)(TOKENS)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_contract_adds_no_graph_break(dynamic):
    torch.compiler.reset()
    kernel = contract(
        first,
        inputs={"tokens": "*B N H D", "positions": "*#B N D/4"},
        output="*B N H D",
        contiguous=["tokens"],
        dtypes={"positions": torch.long},
        reference=first,
    )

    def step(tokens, positions):
        return kernel(tokens + 1, positions=positions, scale=2)

    whole = torch.compile(step, fullgraph=True, backend="eager", dynamic=dynamic)
    assert torch.equal(whole(TOKENS, POSITIONS), TOKENS * 4)
    assert torch.equal(whole(TOKENS[:1], POSITIONS[:1]), TOKENS[:1] * 4)
    torch.compiler.reset()
    lenient = torch.compile(step, backend="eager", dynamic=dynamic)
    assert "where N is 3" in raised(lenient, TOKENS, POSITIONS[:, :2]).message
