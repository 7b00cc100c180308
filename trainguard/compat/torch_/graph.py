"""Reads the nodes of an autograd graph, whose attributes are private in torch 2.6 to 2.13. It changes none."""

import re
from collections.abc import Container, Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

Coordinates = list[np.ndarray]
"""One array for each axis of a tensor. Together they name some of its elements."""

backward_number = torch._C._current_graph_task_id
"""Returns -1 outside a backward pass."""

PRODUCTS = ("Mm", "Addmm", "Bmm", "Linear", "Convolution")
MOVERS = ("Roll", "Cat", "ConstantPadNd", "Flip")
"""These move elements between positions in ways that `step_back` does not follow."""
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")
_SELECTIONS = ("Transpose", "Permute", "Slice", "Select", "Split", "SplitWithSizes", "Unbind", "Index", "IndexSelect")
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Log", "Exp", "Clamp", "MaskedFill", "Where", "NanToNum"),
    *("LogSoftmax", "Softmax", "CopySlices", "IndexPut"),
)


def kind(node: Any) -> str:
    """`Slice` for a `SliceBackward0`."""
    return re.sub(r"Backward\d*$", "", node.name()).rpartition("::")[2]


def nodes(loss: Any, *, stop_at: Container[str] = (), ends: Container[Any] = ()) -> Iterator[Any]:
    """Each node of the loss's graph once. Does not go past nodes of a kind in `stop_at`, or those in `ends`."""
    pending, seen = [getattr(loss, "grad_fn", None)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not (stop_at and kind(node) in stop_at) and node not in ends:
                pending += [source for source, _ in node.next_functions]


def is_opaque(node: Any) -> bool:
    """A leaf, or a function that is written in Python, as a compiled graph and a quantised layer are."""
    return isinstance(node, BackwardCFunction) or kind(node) == "AccumulateGrad"


def only_moves_elements(node: Any) -> bool:
    name = kind(node)
    return name in _RESHAPES or name in _SELECTIONS or (name == "Expand" and input_shape(node) == output_shape(node, 0))


def next_sequence_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def output_shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def input_shape(node: Any) -> tuple[int, ...] | None:
    source, output = node.next_functions[0]
    return None if source is None else output_shape(source, output)


def saved(node: Any, name: str) -> int:
    """Negative numbers are shown as unsigned ones."""
    return int((getattr(node, f"_saved_{name}") or 0) + 2**63) % 2**64 - 2**63


def reduction(node: Any) -> str | None:
    """The reduction of a cross-entropy with class indices as targets. None for any other node."""
    is_loss = node is not None and kind(node) == "NllLoss"
    return ("none", "mean", "sum")[saved(node, "reduction")] if is_loss else None


def step_back(node: Any, output: int, at: Coordinates) -> tuple[Any, int, Coordinates] | None:
    """Where these elements of the node's output came from. For a matrix product: the start of their input rows."""
    name, shape = kind(node), output_shape(node, output)
    sources = [(source, number) for source, number in node.next_functions if source is not None]
    if name in ("Mm", "Addmm"):
        source, number = node.next_functions[name == "Addmm"]
        return None if source is None else (source, number, [at[0], 0 * at[0]])
    if name == "Bmm":  # A frozen layer multiplies like this if its input is a slice.
        source, number = node.next_functions[0]
        return None if source is None else (source, number, [at[0], at[1], 0 * at[0]])
    if name in _ELEMENTWISE or name == "Expand":
        return next(((*source, at) for source in sources if output_shape(*source) == shape), None)
    if not sources or not only_moves_elements(node):
        return None
    before = output_shape(*sources[0])
    if name in _RESHAPES:
        moved: Coordinates | None = list(np.unravel_index(np.ravel_multi_index(at, shape), before))
    elif name in ("Index", "IndexSelect"):
        moved = _before_indexing(node, at, before)
    else:
        moved = _before_selection(node, output, list(at), before)
    return None if moved is None else (*sources[0], moved)


def _before_selection(node: Any, output: int, at: Coordinates, before: tuple[int, ...]) -> Coordinates:
    name = kind(node)
    if name == "Permute":
        order = [axis % 2**64 - 2**64 if axis >= 2**63 else axis for axis in node._saved_dims]
        return [at[place] for place in np.argsort(np.mod(order, len(before)))]
    if name == "Transpose":
        first, second = saved(node, "dim0"), saved(node, "dim1")
        at[first], at[second] = at[second], at[first]
        return at
    axis = saved(node, "dim") % len(before)
    if name == "Slice":
        at[axis] = slice(saved(node, "start"), None).indices(before[axis])[0] + saved(node, "step") * at[axis]
    elif name in ("Select", "Unbind"):
        at.insert(axis, np.full_like(at[0], (saved(node, "index") if name == "Select" else output) % before[axis]))
    else:
        at[axis] = at[axis] + sum(output_shape(node, earlier)[axis] for earlier in range(output))
    return at


def _before_indexing(node: Any, at: Coordinates, before: tuple[int, ...]) -> Coordinates | None:
    """Only where the last axis is left whole. Reading a tensor that a checkpoint has packed would recompute it."""
    single = kind(node) == "IndexSelect"
    packed = [node._raw_saved_index] if single else node._raw_saved_indices
    if any(getattr(tensor, "unpack_hook", True) is not None for tensor in packed):
        return None
    indices = [None] * (saved(node, "dim") % len(before)) + [node._saved_index] if single else node._saved_indices
    if sum(index.ndim if index is not None and index.dtype is torch.bool else 1 for index in indices) >= len(before):
        return None
    chosen = tuple(slice(None) if index is None else index.cpu() for index in indices)
    rows = torch.arange(prod(before[:-1]), device="cpu").view(before[:-1])[chosen].numpy()
    return [*np.unravel_index(rows[tuple(at[:-1])], before[:-1]), at[-1]]


def may_reach_weights(loss: torch.Tensor, held: Container[int]) -> bool:
    """False only if no gradient of the loss can arrive at a parameter, or at a tensor whose id is in `held`.

    A function written in Python and a hook can start a backward pass of their own, so they may reach anything.
    """

    def counts(leaf: torch.Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) or id(leaf) in held or bool(leaf._backward_hooks)

    def may_reach(node: Any) -> bool:
        return isinstance(node, BackwardCFunction) or (hasattr(node, "variable") and counts(node.variable))

    return loss.requires_grad and (counts(loss) or any(map(may_reach, nodes(loss))))
