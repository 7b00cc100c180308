"""Builds the small C++ extensions of the examples and the tests. Needs a C++ compiler."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

ROOT = Path(__file__).resolve().parents[1]
TORCH = Path(torch.__file__).parent
ROTARY = ROOT / "examples/assets/rotary.cpp"


def build(source: Path, *, stale: bool = False) -> Path:
    """The library, built once. A `stale` one is built against headers that keep a tensor's rank in another place."""
    key = hashlib.sha256(f"{source.read_text()}{torch.__version__}{TORCH}".encode()).hexdigest()[:12]
    library = ROOT / "build/extensions" / f"{'stale' if stale else 'fresh'}-{key}" / f"{source.stem}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        if stale:
            _move_the_rank(Path(folder))
        draft = Path(folder) / library.name
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += [f"-I{path}" for path in (folder, TORCH / "include", sysconfig.get_path("include"))]
        command += [str(source), "-o", str(draft), f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
        subprocess.run(command, check=True)
        draft.replace(library)
    return library


def load(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _move_the_rank(folder: Path) -> None:
    """Stands in for the headers of another torch: the same fields at other offsets."""
    header = "c10/core/impl/SizesAndStrides.h"
    pattern = re.compile(r"(  size_t size_(?:\{1\})?;\n)(  union \{.*?\n  \};\n)", re.DOTALL)
    text, count = pattern.subn(r"\2\1", (TORCH / "include" / header).read_text())
    if count != 1:
        raise RuntimeError(f"{header} of torch {torch.__version__} has no field size_ to move")
    (folder / header).parent.mkdir(parents=True)
    (folder / header).write_text(text)
