"""A pass over a prepared loader in a loop that does not use trainguard."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import ref

import torch

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.compat.torch_.tensors import tensors_in, version
from trainguard.runtime.loop_driver import LoaderPass


@dataclass(eq=False)
class PreparedPass(LoaderPass):
    tap: LoaderTap | None = None
    """None if the same loader is already being read. The batches of this pass are then not followed."""
    latest: CollatedBatch | None = None
    """The latest batch, until the model is called with it."""
    versions: dict[int, int] = field(default_factory=dict)
    """The version counter of each of its tensors, by their `id`."""
    on_device: dict[str, ref[torch.Tensor]] = field(default_factory=dict)
    """Its tensors on an accelerator. The loop may pop some before it calls the model, and use them in its loss."""
    split: str | None = None
    """Known once the model has been called with one of the batches."""

    def hand_over(self, collated: CollatedBatch) -> None:
        """The loop is about to get this batch."""
        inputs, tensors = collated.inputs, tensors_in(collated.inputs)
        self.latest, self.versions = collated, {id(tensor): version(tensor) for tensor in tensors}
        if isinstance(inputs, Mapping) and tensors and not tensors[0].is_cpu:
            self.on_device = {key: ref(part) for key, part in inputs.items() if isinstance(part, torch.Tensor)}

    def is_unchanged(self, given: list[torch.Tensor]) -> bool:
        """Whether they are all tensors of the latest batch, with the values that they came with."""
        return all(self.versions.get(id(tensor)) == version(tensor) for tensor in given)
