"""The kernel that a mixture of experts chooses for few tokens without gradients (transformers 5.27)."""

import sys

from trainguard.compat.patcher import Patcher


def use_grouped_experts(patcher: Patcher) -> None:
    """The other one copies an expert's weights for each token, which may take more memory than a training step."""
    moe = sys.modules.get("transformers.integrations.moe")
    if hasattr(moe, "get_best_experts_implementation"):
        patcher.set(moe, "get_best_experts_implementation", lambda *args: "grouped_mm")
