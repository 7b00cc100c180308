import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from examples import strided_buffer
from trainguard import layout

thorough = settings(max_examples=400, deadline=None, database=None)


@st.composite
def tensors(draw):
    """Dense, permuted and sliced layouts, and arbitrary strides that may overlap."""
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 6]), max_size=4))
    strides, extent = [0] * len(shape), 1
    for axis in draw(st.just(range(len(shape))[::-1]) | st.permutations(range(len(shape)))):
        strides[axis] = draw(st.sampled_from([extent, extent, extent, 2 * extent]) | st.integers(0, 12))
        extent = max(strides[axis], 1) * max(shape[axis], 1)
    offset = draw(st.integers(0, 3))
    size = offset + 1 + sum(stride * max(length - 1, 0) for length, stride in zip(shape, strides, strict=True))
    return torch.arange(size).as_strided(shape, strides, offset)


@st.composite
def views(draw):
    tensor = draw(tensors())
    left, target = tensor.numel(), []
    for _ in range(draw(st.integers(0, 3))):
        target.append(draw(st.sampled_from([size for size in range(1, 13) if left % size == 0])))
        left //= target[-1]
    target.insert(draw(st.integers(0, len(target))), draw(st.sampled_from([left, -1])))
    return tensor, draw(st.sampled_from([target] * 4 + [draw(st.lists(st.integers(-2, 4), max_size=3))]))


@seed(1)
@thorough
@given(views())
def test_explain_view_agrees_with_torch(case):
    tensor, target = case
    try:
        tensor.view(target)
        legal = True
    except RuntimeError:
        legal = False
    assert (layout.explain_view(tensor, target) is None) == legal


@seed(2)
@thorough
@given(tensors())
def test_canonical_strides_keeps_the_values_and_copies_only_what_is_out_of_order(tensor):
    result = layout.canonical_strides(tensor)
    assert torch.equal(result, tensor)
    assert result.stride() == torch.empty(tensor.shape).stride()
    if tensor.numel():
        # Each element's value is its address.
        in_order = (np.diff(tensor.flatten().numpy()) == 1).all()
        assert (result.data_ptr() == tensor.data_ptr()) == in_order


def test_canonical_strides_passes_gradients_on():
    leaf = torch.ones(3, 2, requires_grad=True)
    (layout.canonical_strides(leaf[1:2, :1]).sum() + layout.canonical_strides(leaf.t())[1, 2]).backward()
    assert leaf.grad.tolist() == [[0, 0], [1, 0], [0, 1]]


def test_a_lazy_conjugate_ends_up_in_memory():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert layout.canonical_strides(conjugate).numpy().tolist() == [1 - 2j]
    assert layout.canonical_strides(conjugate.imag).numpy().tolist() == [-2]


def test_what_has_no_strides_is_refused():
    with pytest.raises(TypeError, match="takes a tensor, not list"):
        layout.canonical_strides([1])
    with pytest.raises(ValueError, match="sparse"):
        layout.canonical_strides(torch.eye(2).to_sparse())


def test_the_example(capsys):
    strided_buffer.main()
    out = capsys.readouterr().out
    assert "is_contiguous() is True, and yet: RuntimeError" in out
    assert "(2,) become (1,)" in out and "Same memory: True" in out
