"""The functions of `torch.cuda`, which a CPU-only build has no bindings for."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from tests.emulated_cuda.library import generators, native, state

_resize, _clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone


def _start() -> None:
    if state.bad_fork:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. "
            "To use CUDA with multiprocessing, you must use the 'spawn' start method"
        )
    state.started = torch.cuda._initialized = True


def _index(device: Any = None) -> int:
    _start()
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= state.devices:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return native.current_device() if index is None else index


def _exchange_device(device: Any) -> int:
    if isinstance(device, int) and device < 0:
        return -1
    before = _index()
    native.set_device(_index(device))
    return before


def _properties(device: Any = None) -> SimpleNamespace:
    memory = {"total_memory": state.capacity[_index(device)], "memory_clock_rate": 1_215_000, "memory_bus_width": 5120}
    return SimpleNamespace(name="Emulated CUDA device", major=8, minor=0, multi_processor_count=1, **memory)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    index = _index(device)
    return state.capacity[index] - state.allocated[index], state.capacity[index]


def _counter(name: str) -> Callable[..., int]:
    return lambda device=None: getattr(state, name)[_index(device)] if state.started else 0


def _reset_peak(device: Any = None) -> None:
    state.peak[_index(device)] = state.allocated[_index(device)]


def _statistics(device: Any = None) -> dict[str, int]:
    now, peak = _counter("allocated")(device), _counter("peak")(device)
    kinds = ("allocated", "active", "reserved")
    return {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in (("current", now), ("peak", peak))}


def _is_capturing() -> bool:
    """The real one asks the driver without starting CUDA."""
    if state.bad_fork:
        raise RuntimeError("CUDA error: initialization error")
    return False


def _synchronize(device: Any = None) -> None:
    _start()
    state.syncs += 1


def _seed(seed: int, all_devices: bool = False) -> None:
    for generator in () if state.bad_fork else generators if all_devices else [generators[native.current_device()]]:
        generator.manual_seed(int(seed))


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> "Stream":
        return super().__new__(cls, stream_id=0, device_index=_index(device), device_type=1)


def _resize_storage(storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return _resize(storage, size)
    _start()
    if not native.resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    return storage


def _copy_storage(storage: Any, device: Any, non_blocking: bool = False) -> Any:
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def _clone_storage(storage: Any) -> Any:
    return _copy_storage(storage, storage.device) if storage.device.type == "cuda" else _clone(storage)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def install() -> None:
    shared = {"device_count": lambda: state.devices}
    memory = {
        "memory_allocated": _counter("allocated"),
        "memory_reserved": _counter("allocated"),
        "max_memory_allocated": _counter("peak"),
        "max_memory_reserved": _counter("peak"),
        "memory_stats": _statistics,
        "reset_peak_memory_stats": _reset_peak,
        "empty_cache": _nothing,
    }
    starting = {"_lazy_init": _start, "current_device": _index}
    vars(torch.accelerator).update(shared | memory, get_memory_info=_free_and_total)
    vars(torch.cuda.random).update(shared | starting, _lazy_call=lambda call, **_: state.bad_fork or call())
    vars(torch.cuda).update(
        shared | memory | starting,
        default_generators=generators,
        is_available=lambda: True,
        _is_in_bad_fork=lambda: bool(state.bad_fork),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda device: _exchange_device(device),  # Dynamo tells the two apart.
        set_device=lambda device: _nothing(_exchange_device(device)),
        synchronize=_synchronize,
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: _index() >= 0,
        is_current_stream_capturing=_is_capturing,
        mem_get_info=_free_and_total,
        set_sync_debug_mode=lambda mode: setattr(state, "warns", mode not in (0, "default")),
        manual_seed=_seed,
        manual_seed_all=lambda seed: _seed(seed, all_devices=True),
        Stream=Stream,
        Event=lambda *args, **kwargs: torch.Event("cuda"),
        current_stream=Stream,
        default_stream=Stream,
        stream=lambda stream: contextlib.nullcontext(),
    )
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing)  # DeepSpeed marks its steps for profilers.
    for name, method in (("resize_", _resize_storage), ("clone", _clone_storage)):
        setattr(torch.UntypedStorage, name, method)
    vars(torch.storage)["_to"] = _copy_storage
