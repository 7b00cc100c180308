"""A traced pass on the side, for when the real one cannot be traced or has not been run.

That is the case in preflight, under `torch.compile` and `nn.DataParallel`, and after an untraced step has failed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainguard.batches.input_cloner import InputCloner
from trainguard.compat.models import is_sharded
from trainguard.inspection.source import causes, describe
from trainguard.probes.sandbox import copy_to, device_of, has_weights, side_pass
from trainguard.tracing.forward import ForwardTrace


class _Halt(BaseException):
    """Ends a rehearsal early, past any `except Exception` in the model."""


@dataclass(frozen=True)
class Rehearsal:
    model: nn.Module
    loss: Callable[[nn.Module, Any], Any]
    owners: tuple[Any, ...] = ()
    """Objects besides the model that computing the loss may change."""
    distributed: bool = False
    """The loss may gather from other ranks, which are not rehearsing, so the pass then ends with the model."""
    sees_loss: bool = True
    """False for a hand-written loop, where `loss` can only call the model."""
    backbone: nn.Module | None = None
    """Set where all that follows it is a library's own loss, which is slow on fake tensors and needs no check."""

    def run(
        self, inputs: Any, new_inquiry: Callable[[], ForwardTrace], shield: InputCloner | None = None
    ) -> tuple[ForwardTrace, str | None]:
        """The inquiry that was carried out, and the reason if it came to no end."""
        inquiry, reason = new_inquiry(), "a sharded model cannot be run on the side"
        if not is_sharded(self.model):
            for fake in (True, False) if has_weights(self.model) else (True,):
                inquiry = new_inquiry()
                if (failure := self.attempt(inputs, inquiry, shield, fake=fake)) is None:
                    return inquiry, None
                reason = f"the model does not run on {'fake tensors' if fake else 'the side'} ({describe(failure)})"
        inquiry.give_up()
        return inquiry, reason

    def attempt(
        self, inputs: Any, inquiry: ForwardTrace, shield: InputCloner | None, *, fake: bool
    ) -> Exception | None:
        """One pass. Returns the exception if the model raised one that the inquiry cannot explain."""
        returned = False

        def after_model(*_: Any) -> None:
            nonlocal returned
            returned = True
            if self.distributed or self.backbone is not None:
                raise _Halt

        inputs = copy_to(inputs, device_of(self.model))
        try:
            with side_pass(self.model, *self.owners, fake=fake):
                for last in filter(None, (self.backbone, self.model)):
                    last.register_forward_hook(after_model)
                if shield is not None:
                    shield.hook(self.model)
                    shield.begin(inputs, ())
                inquiry.start()
                try:
                    self.loss(self.model, inputs)
                finally:
                    inquiry.stop()
                    if shield is not None:
                        shield.end()
        except _Halt:
            inquiry.conclude(reached_loss=False)
        except Exception as error:
            if not (fake and _needs_values(error)) and inquiry.explain(error):
                return None
            if not returned:
                return error
            inquiry.conclude(reached_loss=False)
        else:
            inquiry.conclude(reached_loss=self.sees_loss)
        return None


def _needs_values(error: BaseException) -> bool:
    """Whether the exception is a limit of fake tensors, and says nothing about the model."""
    return any(
        type(cause).__module__.startswith(("torch._subclasses", "torch.fx")) or "fake" in str(cause).lower()
        for cause in causes(error)
    )
