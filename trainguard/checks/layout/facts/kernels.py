"""Calls of kernels, and what went wrong with them."""

import re
from dataclasses import dataclass

_RANK = re.compile(
    r"(?:must|should|has to|needs to|expected(?: \w+)? to) (?:have|be)(?: an?| exactly| of)? "
    r"(?:(\d)[- ]?(?:dimensions?|dimensional|dims?|d)|rank[- ](\d))(?: tensor)?(?=\s*$|[.;(]|,? (?:but|got)|\s\()",
    re.IGNORECASE,
)
_ASSERTED_RANK = re.compile(r"(\w+)(?:\.|->)(?:dim|ndimension)\(\) == (\d)(?: to be true|\s*$)")
_CONTIGUOUS = re.compile(r"(?:must be|should be|is not|are not) (?:a )?contiguous(?: tensor)?\.?\s*$")
_SUBJECT = re.compile(r"(?:^|: |[Ee]xpected |[Tt]he )['\"`]?(\w+)['\"`]?(?: tensor)? ?$")


@dataclass(frozen=True)
class KernelArgument:
    """One argument of a kernel. `shape` is None if its value could not be recovered."""

    name: str
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    contiguous: bool = True
    declared: bool = True
    """Whether `name` is the kernel's parameter name, instead of the caller's expression."""

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name} is unknown"
        strides = "" if self.contiguous else f" with strides {self.strides}"
        return f"{self.name} is {self.shape} {self.dtype} on {self.device}{strides}"


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    arguments: tuple[KernelArgument, ...]
    location: str | None
    library: str | None = None
    """The file of a kernel that was compiled against torch."""
    torch: str = ""

    @property
    def listing(self) -> str:
        return "; ".join(map(str, self.arguments))

    @property
    def evidence(self) -> dict[str, object]:
        shapes = {argument.name: list(argument.shape) for argument in self.arguments if argument.shape is not None}
        return {"kernel": self.kernel, "shapes": shapes, "library": self.library, "torch": self.torch}


@dataclass(frozen=True)
class ContractViolation:
    """An argument does not meet a contract."""

    call: KernelCall
    argument: str
    problem: str
    fix: str


@dataclass(frozen=True)
class WrongResult:
    """A kernel's result differs from that of its reference."""

    call: KernelCall
    difference: str


@dataclass(frozen=True)
class KernelRejection:
    """A compiled kernel raised an exception about its arguments."""

    call: KernelCall
    complaint: str

    @property
    def justified(self) -> bool | None:
        """Whether the error message is true for the arguments. None if that cannot be decided."""
        rank: int | None
        if match := _ASSERTED_RANK.search(self.complaint):
            subject, rank = match[1], int(match[2])
        elif match := _RANK.search(self.complaint) or _CONTIGUOUS.search(self.complaint):
            named = _SUBJECT.search(self.complaint[: match.start()] or match[0].rpartition(" to ")[0])
            subject, rank = named[1] if named else "", int(match[1] or match[2]) if match.re is _RANK else None
        else:
            return None
        arguments = self.call.arguments
        # A caller's variable may have that name and be passed in the wrong position, so only the first one counts.
        meant = [each for at, each in enumerate(arguments) if each.name == subject and (each.declared or at == 0)]
        faults = {
            None if each.shape is None else not each.contiguous if rank is None else len(each.shape) != rank
            for each in meant or arguments
        }
        if not meant and faults == {False} and not any(each.name == subject for each in arguments):
            # The message may be about a tensor that the kernel created itself, unless it says "input".
            return False if subject.lower() in ("input", "inputs") else None
        return faults.pop() if len(faults) == 1 else None


@dataclass(frozen=True)
class LoadFailure:
    """A library needs a symbol that the running torch does not have."""

    library: str
    symbol: str
    torch: str
    location: str | None
