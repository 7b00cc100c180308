"""Serves Transformers' default kernels for CUDA from `hub_layers.py`. The hub's are compiled for real devices."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

_BUILD_NAME = "_liger_kernels_cuda_0a1b2c3"
"""`kernels` names a module after its build, and not after any package."""


def _load(repository: Any) -> type:
    if _BUILD_NAME not in sys.modules:
        file = Path(__file__).with_name("hub_layers.py")
        spec = importlib.util.spec_from_file_location(_BUILD_NAME, file, submodule_search_locations=[str(file.parent)])
        assert spec and spec.loader
        sys.modules[_BUILD_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_BUILD_NAME])
    if (layer := getattr(sys.modules[_BUILD_NAME], repository.layer_name, None)) is None:
        raise FileNotFoundError(f"the emulated device has no build of {repository.layer_name}")
    return layer


def install() -> None:
    if importlib.util.find_spec("kernels"):
        importlib.import_module("kernels").LayerRepository.load = _load
