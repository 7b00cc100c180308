"""Reads the traceback of an exception in a hand-written loop's loss, which no dry run can repeat."""

import dis
from traceback import walk_tb

from torch.nn import functional

from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.inspection.source import is_installed, outside_torch

_CLASS_LOSSES = (functional.cross_entropy.__code__, functional.nll_loss.__code__)
_COMPUTING = ("torch.nn.", "torch._tensor", "torch.functional", "torch.distributions.", "transformers.loss.")


def is_from_a_loss(error: Exception) -> bool:
    """Whether a tensor operation or the user's code raised it. A logger, a file or the loop's `raise` is no loss."""
    entries = list(outside_torch(error.__traceback__))
    if isinstance(error, OSError | StopIteration) or not entries:
        return False
    frames = [frame for frame, _ in walk_tb(entries[-1])]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(name.startswith(_COMPUTING) for name in modules):
        return True
    if any(name.startswith("torch.") for name in modules) or is_installed(frames[0].f_code.co_filename):
        return False
    is_raised_on_purpose = dis.opname[frames[0].f_code.co_code[entries[-1].tb_lasti]] == "RAISE_VARARGS"
    return not is_raised_on_purpose or (len(entries) > 1 and isinstance(error, ValueError | AssertionError))


def label_in_traceback(error: Exception, batch: Batch) -> IndexOutOfRange | None:
    """The target that a classification loss has refused, from the arguments that its frame still holds."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code in _CLASS_LOSSES]
    if not frames or "out of bounds" not in str(error):
        return None
    scores, targets, ignored = (frames[-1].f_locals.get(name) for name in ("input", "target", "ignore_index"))
    if scores is None or targets is None or not is_plain(targets) or not targets.is_cpu or targets.is_floating_point():
        return None
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    if not (bad := targets[((targets < 0) | (targets >= classes)) & (targets != ignored)].tolist()):
        return None
    columns = [key for key, column in batch.columns.items() if column.high is not None and column.role != "ids"]
    holding = [key for key in columns if (batch.array(key) == bad[0]).any()]
    same = (key for key in holding if batch.values[key].flatten().long().equal(targets.flatten().long()))
    named = (key for key in holding if batch.columns[key].role == "labels")
    return IndexOutOfRange("label", bad[0], classes, None, next(same, None) or next(named, None), batch)
