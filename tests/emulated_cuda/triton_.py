"""Where Triton is installed, its kernels run in its interpreter. Call `install` before it is imported."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch


def _pass_floats_as_tensors(interpreter: Any, language: Any) -> None:
    """As a compiled kernel gets them."""
    convert = interpreter._implicit_cvt

    def converted(value: Any) -> Any:
        if type(value) is not float:
            return convert(value)
        return language.tensor(
            interpreter.TensorHandle(np.array([value], np.float32), language.float32), language.float32
        )

    interpreter._implicit_cvt = converted


def install() -> None:
    if not find_spec("triton"):
        return
    # Without a path for libcuda, Unsloth runs `ldconfig` if it is imported by root.
    os.environ |= {"TRITON_INTERPRET": "1", "TRITON_LIBCUDA_PATH": os.devnull}
    language, libdevice = import_module("triton.language"), import_module("triton.language.extra.libdevice")
    # The interpreter has none of libdevice's functions.
    vars(libdevice).update(rsqrt=lambda x: language.rsqrt(x), tanh=lambda x: 2 / (1 + language.exp(-2 * x)) - 1)
    vars(libdevice).update(expm1=lambda x: language.exp(x) - 1, log1p=lambda x: language.log(1 + x))
    vars(libdevice).update(mul_rn=lambda x, y: x * y)
    _pass_floats_as_tensors(import_module("triton.runtime.interpreter"), language)
    if find_spec("unsloth"):  # It compiles with Inductor, which has no interpreter.
        os.environ |= {"TORCHDYNAMO_DISABLE": "1", "UNSLOTH_COMPILE_DISABLE": "1"}
        vars(torch._C)["_cuda_getCurrentRawStream"], torch.version.cuda = lambda index: 0, "12.8"
