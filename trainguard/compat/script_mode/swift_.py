"""ms-swift downloads a model's files before it calls `from_pretrained`."""

from collections.abc import Callable
from typing import Any

from trainguard.compat.patcher import Patcher


def skip_weight_downloads(patcher: Patcher) -> None:
    from swift.hub import HFHub, MSHub

    def download(original: Callable[..., Any], hub: Any, name: str, revision: Any, ignored: Any, **more: Any) -> Any:
        return original(hub, name, revision, [*(ignored or ()), "*.bin", "*.safetensors"], **more)

    for hub in (HFHub, MSHub):
        patcher.wrap(hub, "download_model", download)
