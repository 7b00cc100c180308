"""A backward pass for a forked child, in which torch's engine may refuse to start (torch 2.6 to 2.13).

It refuses once the parent has run any backward pass on a machine with a GPU, as the engine's threads are gone. The
nodes of the graph are then called from Python, in the engine's order. Hooks on nodes and on leaves run; those that
`Tensor.register_hook` has put on other tensors cannot be reached.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import _CheckpointFrame

from trainguard.compat.patcher import Patcher

Gradients = tuple[Tensor | None, ...]

_REFUSAL = "Autograd-and-Fork"
_pass_numbers = count(1 << 40)


def keep_backward_working() -> None:
    """Permanent, so call it only in a forked child."""
    if not isinstance(Variable._execution_engine, _Engine):
        Variable._execution_engine = _Engine(Variable._execution_engine)  # type: ignore[assignment]
        Patcher().wrap(FunctionCtx, "set_materialize_grads", _note_materializing)


def _note_materializing(original: Callable[..., None], ctx: Any, value: bool) -> None:
    """The setting cannot be read back."""
    ctx._trainguard_takes_none = not value
    original(ctx, value)


class _Engine:
    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._native.run_backward(*args, **kwargs)
        except RuntimeError as error:
            if _REFUSAL not in str(error):
                raise
        return run_backward(*args, **kwargs)


def run_backward(
    tensors: Sequence[Any],
    grad_tensors: Gradients,
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any] = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
) -> Gradients:
    """With the arguments of the engine's own method."""
    roots, wanted = [_edge(each) for each in tensors], [_edge(each) for each in inputs]
    walk = _Walk([node for node, _ in roots], {node for node, _ in wanted}, keep_graph, accumulate_grad)
    number = next(_pass_numbers)
    with Patcher() as patcher, torch.set_grad_enabled(create_graph):
        # Without a task id, a checkpoint would recompute its layer for each saved tensor.
        patcher.set(torch._C, "_current_graph_task_id", lambda: number)
        if not keep_graph and hasattr(_CheckpointFrame, "get_inputs"):
            patcher.wrap(_CheckpointFrame, "get_inputs", _once)
        walk.run(roots, grad_tensors)
    if accumulate_grad:
        return ()
    found = tuple(walk.arrived[node][output] if node in walk.arrived else None for node, output in wanted)
    if not allow_unreachable and any(gradient is None for gradient in found):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph")
    return found


class _Walk:
    def __init__(self, roots: list[Any], wanted: set[Any], keeps_graph: bool, accumulates: bool) -> None:
        self._wanted, self._keeps_graph, self._accumulates = wanted, keeps_graph, accumulates
        self._sums: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        self.arrived: dict[Any, Gradients] = {}
        users: dict[Any, list[Any]] = defaultdict(list)
        nodes = _reached(roots, _sources)
        for node in nodes:
            for source in _sources(node):
                users[source].append(node)
        self._needed = _reached(wanted & nodes, users.__getitem__) if wanted else nodes
        self._waits = Counter({node: len(users[node]) for node in self._needed})

    def run(self, roots: list[tuple[Any, int]], gradients: Gradients) -> None:
        self._add(roots, gradients)
        ready: list[tuple[int, int, Any]] = []
        candidates = [node for node, _ in roots]
        while True:
            for node in dict.fromkeys(candidates):
                if node in self._needed and not self._waits[node]:
                    heapq.heappush(ready, (-node._sequence_nr(), id(node), node))
            if not ready:
                return
            node = heapq.heappop(ready)[-1]
            self._visit(node)
            self._waits.subtract(candidates := _sources(node))

    def _visit(self, node: Any) -> None:
        given: Any = tuple(map(self._sums.pop(node, {}).get, range(len(node._input_metadata))))
        leaf = node.variable if type(node).__name__ == "AccumulateGrad" else None
        for hook in list((leaf._backward_hooks or {}).values()) if leaf is not None and given[0] is not None else ():
            given = given if (changed := hook(given[0])) is None else (changed,)
        if node in self._wanted and not self._accumulates:
            self.arrived[node] = given
        if leaf is not None:
            if self._accumulates and given[0] is not None:
                _accumulate(leaf, given[0])
        elif not self._needed.isdisjoint(_sources(node)):
            for hook in _hooks(node.register_prehook):
                given = hook(given) or given
            results = _call(node, given)
            for hook in _hooks(node.register_hook):
                results = hook(results, given) or results
            del given
            if not self._keeps_graph:
                _release(node)
            self._add(node.next_functions, results)

    def _add(self, edges: Sequence[tuple[Any, int]], gradients: Gradients) -> None:
        for (node, output), gradient in zip(edges, gradients, strict=True):
            if gradient is not None and node in self._needed:
                expected, sums = node._input_metadata[output], self._sums[node]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                sums[output] = sums[output] + gradient if output in sums else gradient


def _edge(value: Any) -> tuple[Any, int]:
    edge = value if isinstance(value, GradientEdge) else get_gradient_edge(value)
    return edge.node, edge.output_nr


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _reached(start: Any, neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    pending, seen = list(start), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += neighbours(node)
    return seen


def _hooks(register: Callable[[Any], Any]) -> list[Any]:
    """A node shows its hooks only through the handle of another."""
    handle = register(print)
    known = handle.hooks_dict_ref()
    handle.remove()
    return list(known.values())


def _call(node: Any, given: Gradients) -> Gradients:
    """One result for each of the node's edges."""
    if not isinstance(node, BackwardCFunction):
        results = node(*given)
        return results if isinstance(results, tuple) else (results,)
    function: Any = node
    if not vars(function).get("_trainguard_takes_none"):
        pairs = zip(given, function._input_metadata, strict=True)
        given = tuple(torch.zeros(like.shape, dtype=like.dtype) if it is None else it for it, like in pairs)
    results = function.apply(*given)
    # It returns a gradient for each argument of its `forward`, and has an edge for each tensor among them.
    pairs = zip(results if isinstance(results, tuple | list) else (results,), function.needs_input_grad, strict=False)
    needed = (result for result, is_needed in pairs if is_needed)
    return tuple(None if source is None else next(needed) for source, _ in function.next_functions)


def _accumulate(leaf: Any, gradient: Tensor) -> None:
    if leaf.grad is not None:
        leaf.grad += gradient
    else:
        leaf.grad = gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
    for hook in list((leaf._post_accumulate_grad_hooks or {}).values()):
        hook(leaf)


def _release(node: Any) -> None:
    """Frees the node's saved tensors. The memory estimate relies on that."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        held = getattr(node, name)
        for saved in held if isinstance(held, tuple) else (held,):
            with suppress(RuntimeError, ValueError):  # It is empty, or a checkpoint holds it.
                saved.register_hooks(lambda _: None, lambda _: None)


def _once(get_inputs: Callable[[Any], Any], frame: Any) -> Any:
    """A checkpoint's inputs would otherwise live as long as the whole graph."""
    inputs, frame.saved_args = get_inputs(frame), []
    return inputs


@cache
def _saved_names(kind: Hashable) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
