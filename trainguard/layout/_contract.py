"""Checks the calls of a kernel against declared shapes, dtypes and strides."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from trainguard.checks.layout.facts.kernels import ContractViolation, KernelCall, KernelRejection, WrongResult
from trainguard.checks.layout.facts.shapes import DeclaredShape
from trainguard.compat.torch_.extensions import kernel_name
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.findings import TrainGuardError
from trainguard.inspection.source import caller
from trainguard.layout import _reference
from trainguard.layout._axes import ShapeSpec
from trainguard.layout._listener import report_fact
from trainguard.layout._strides import canonical_strides, restrided
from trainguard.tracing.kernel_errors import attach_fault, call_facts, kernel_fault, rejection

Dtypes = torch.dtype | Iterable[torch.dtype]


def contract(
    fn: Callable[..., Any],
    *,
    inputs: Mapping[str, str | None],
    output: str | Sequence[str | None] | None = None,
    contiguous: Iterable[str] = (),
    dtypes: Mapping[str, Dtypes] | Dtypes | None = None,
    reference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Wrap a kernel, Python or compiled, so that a call which breaks the contract raises `TrainGuardError`.

    `inputs` is like `{"tokens": "B N H D"}`, in positional order, with jaxtyping's axis syntax. Further arguments and
    `None` specs pass unchecked. Tensors must share a device. Those named in `contiguous` must be dense, and reach `fn`
    with canonical strides. With `reference`, the first call's result is compared.
    """
    if not callable(fn) or not (reference is None or callable(reference)):
        raise TypeError(f"{'reference' if callable(fn) else 'fn'} must be callable")
    if not isinstance(inputs, Mapping):
        raise TypeError(f'inputs must map names to shapes, as in {{"tokens": "B N D"}}, not {type(inputs).__name__}')
    shapes = {name: None if text is None else ShapeSpec(text, name) for name, text in inputs.items()}
    dense = [contiguous] if isinstance(contiguous, str) else list(contiguous)
    if not isinstance(dtypes, Mapping):
        dtypes = {} if dtypes is None else dict.fromkeys((name for name in shapes if shapes[name]), _dtypes(dtypes))
    for name in (*dense, *dtypes):
        if name not in shapes:
            raise ValueError(f"{name!r} is not one of the inputs: {', '.join(shapes)}")
    texts: Sequence[Any] = output if isinstance(output, tuple | list) else [] if output is None else [output]
    outputs = tuple(None if text is None else ShapeSpec(text, "the output") for text in texts)
    known = {f"{{{name}}}" for name in shapes}.union(*(shape.binds for shape in shapes.values() if shape))
    for shape in filter(None, (*shapes.values(), *outputs)):
        known |= shape.binds
        if unbound := shape.needs - known:
            raise ValueError(f"{shape.text!r} uses {', '.join(sorted(unbound))}, which no input defines")
    terms = tuple((name, shapes[name], name in dense, _dtypes(dtypes.get(name, ()))) for name in shapes)
    return Contract(fn, terms, outputs, not isinstance(output, str), reference)


def _dtypes(given: Dtypes) -> tuple[torch.dtype, ...]:
    kinds = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, torch.dtype) for kind in kinds):
        raise TypeError(f"dtypes must be torch dtypes, such as torch.float32, not {given!r}")
    return kinds


def _eagerly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the method outside `torch.compile`. Only a call that has already failed may cause a graph break."""
    return torch.compiler.disable(method) if torch.compiler.is_compiling() else method


class Contract:
    """An object and not a closure, so that a model which holds one can be pickled."""

    def __init__(
        self,
        fn: Callable[..., Any],
        terms: tuple[tuple[str, ShapeSpec | None, bool, tuple[torch.dtype, ...]], ...],
        outputs: tuple[ShapeSpec | None, ...],
        several: bool,
        reference: Callable[..., Any] | None,
    ) -> None:
        functools.update_wrapper(self, fn, assigned=("__name__", "__doc__"), updated=())
        self._fn, self._terms, self._outputs, self._several = fn, terms, outputs, several
        self._reference = reference
        self._computed = any(shape is not None and shape.needs for shape in (*(t[1] for t in terms), *outputs))

    def __call__(self, /, *given: Any, **kwargs: Any) -> Any:
        args = list(given)
        bound: dict[str, Any] = {}
        violation = self._check_arguments(args, kwargs, bound)
        if violation is not None:
            _eagerly(self._report)(args, kwargs, violation)
            return self._fn(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._reference is not None and _have_values(args, kwargs):
            return self._first_call(self._reference, args, kwargs, bound)
        return self._check_result(self._run(args, kwargs), bound)

    def _check_arguments(
        self, args: list[Any], kwargs: dict[str, Any], bound: dict[str, Any]
    ) -> tuple[str, str, str] | None:
        """The invalid argument, the problem and the fix, if any. Replaces tensors by ones with canonical strides."""
        first, device = "", None
        for at, (name, shape, dense, dtypes) in enumerate(self._terms):
            value = args[at] if at < len(args) else kwargs.get(name)
            if self._computed and isinstance(value, int):
                bound["{" + name + "}"] = value
            if value is None or (shape is None and not dense and not dtypes):
                continue
            if not isinstance(value, torch.Tensor):
                return name, f"{name} is of type {type(value).__name__}, not a tensor", f"Pass a tensor as {name}"
            if shape is not None and (problem := shape.mismatch(value.shape, bound, False)) is not None:
                return name, f"{name} {problem}", f'Pass {name} with the axes "{shape.text}"'
            if dtypes and value.dtype not in dtypes:
                wanted = " or ".join([str(kind) for kind in dtypes])
                return name, f"{name} has dtype {value.dtype}, not {wanted}", f"Pass {name}.to({dtypes[0]})"
            if device is None:
                first, device = name, value.device
            elif value.device != device:
                return name, f"{name} is on {value.device} and {first} on {device}", f"Pass {name}.to({first}.device)"
            if dense:
                if value.layout != torch.strided:
                    return name, f"{name} has layout {value.layout}", f"Pass {name}.to_dense()"
                if not value.is_contiguous():
                    return name, f"{name} is not contiguous", f"Pass {name}.contiguous()"
                if at < len(args):
                    args[at] = _canonical(value)
                else:
                    kwargs[name] = _canonical(value)
        # A formula may use a name that a later argument defines.
        for at, (name, shape, _, _) in enumerate(self._terms if self._computed else ()):
            value = args[at] if at < len(args) else kwargs.get(name)
            if value is not None and shape is not None and shape.computed:
                problem = shape.mismatch(value.shape, bound)
                if problem is not None:
                    return name, f"{name} {problem}", f'Pass {name} with the axes "{shape.text}"'
        return None

    def _run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._fn(*args, **kwargs)
        except TrainGuardError:
            raise
        except Exception as error:
            if not torch.compiler.is_compiling():
                self._explain(error, args, kwargs)
            raise

    def _check_result(self, result: Any, bound: dict[str, Any]) -> Any:
        if not self._outputs:
            return result
        results = result if self._several and isinstance(result, tuple | list) else (result,)
        if len(results) != len(self._outputs):
            _eagerly(self._report_result)(f"returned {len(results)} results, not {len(self._outputs)}")
            return result
        for value, shape in zip(results, self._outputs, strict=True):
            if shape is None:
                continue
            if not isinstance(value, torch.Tensor):
                _eagerly(self._report_result)(f"returned {type(value).__name__} where a tensor is declared")
            elif shape.mismatch(value.shape, bound) is not None:
                _eagerly(self._report_shape)(shape, bound, value)
        return result

    def _first_call(self, reference: Any, args: list[Any], kwargs: dict[str, Any], bound: dict[str, Any]) -> Any:
        expected = _reference.expectation(reference, args, kwargs)
        result = self._check_result(self._run(args, kwargs), bound)
        if (difference := _reference.difference(result, [*args, *kwargs.values()], *expected)) is not None:
            report_fact(WrongResult(self._call(args, kwargs), difference))
        self._reference = None
        return result

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> KernelCall:
        names = [term[0] for term in self._terms]
        values = [(names[at] if at < len(names) else f"argument {at}", value) for at, value in enumerate(args)]
        return call_facts(self._fn, [(name, value, True) for name, value in (*values, *kwargs.items())], caller())

    def _report(self, args: list[Any], kwargs: dict[str, Any], violation: tuple[str, str, str]) -> None:
        report_fact(ContractViolation(self._call(args, kwargs), *violation))

    def _report_result(self, problem: str) -> None:
        self._report([], {}, ("output", f"it {problem}", "Correct the kernel, or `output` in its contract"))

    def _report_shape(self, shape: ShapeSpec, bound: dict[str, Any], value: torch.Tensor) -> None:
        actual = tuple(value.shape)
        report_fact(
            DeclaredShape(kernel_name(self._fn), "its contract", shape.resolved(bound, actual), actual, caller())
        )

    def _explain(self, error: Exception, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Raises for a stale extension. If the arguments may really be invalid, the kernel's exception is kept."""
        if not _have_values(args, kwargs):
            return
        if (fact := kernel_fault(error) or rejection(error, self._call(args, kwargs))) is None:
            return
        if isinstance(fact, KernelRejection) and fact.justified is not False:
            error.add_note(f"trainguard: the arguments meet the contract of {fact.call.kernel}: {fact.call.listing}")
            attach_fault(error, fact)
        else:
            attach_fault(error, None)
            report_fact(fact, error)


def _canonical(dense: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor can have non-canonical strides only if some dimension has size 0 or 1."""
    if torch.compiler.is_compiling():
        return restrided(dense)  # A graph may not ask for the lazy conjugate and negation bits.
    plain = min(dense.shape, default=2) > 1 and not (dense.is_conj() or dense.is_neg())
    return dense if plain else canonical_strides(dense)


def _have_values(args: list[Any], kwargs: dict[str, Any]) -> bool:
    return all(has_values(value) for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
