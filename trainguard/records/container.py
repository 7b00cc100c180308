"""The file of a record or of its examples: safetensors, with the format's number and JSON in the metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from trainguard.records.parsing import Arrays, Malformed, encoder

FORMAT = 2
_DTYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "BF16": "<u2"}
_DTYPES |= {"U16": "<u2", "U32": "<u4", "U64": "<u8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


class Unreadable(Exception):
    """The file is not a record that this version can read. The message says why."""


def pack(document: Any, arrays: Arrays) -> bytes:
    """The document may hold dataclasses and further arrays."""
    text = json.dumps(document, default=encoder(arrays), separators=(",", ":"))
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    contiguous = contiguous or {"empty": np.zeros(0)}  # With no array, safetensors 0.4 writes an invalid header.
    return save(contiguous, {"trainguard_record": str(FORMAT), "record": text})


@contextmanager
def unpacked(path: Path, limit: int) -> Iterator[tuple[int, dict[str, Any], Arrays]]:
    """The format, the document and the arrays. What a wrong value raises in the block becomes `Unreadable` too."""
    try:
        if not path.is_file():
            raise Unreadable("the record cannot be read: it is not a file")
        if (size := path.stat().st_size) > limit:
            raise _damaged(f"it has {size:,} bytes, and the limit is {limit >> 20} MiB")
        tensors = deserialize(content := path.read_bytes())
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        if (version := int(metadata["trainguard_record"])) > FORMAT:
            raise Unreadable(f"the record has format {version}, but this trainguard reads {FORMAT}; upgrade trainguard")
        if version < 1 or type(document := json.loads(metadata["record"])) is not dict:
            raise Malformed("is not that of a record")
        yield version, document, {name: _array(each) for name, each in tensors if each["dtype"] in _DTYPES}
    except OSError as error:
        raise Unreadable(f"the record cannot be read: {error.strerror or error}") from error
    except SafetensorError as error:
        raise _damaged("it is cut off, or is not a safetensors file") from error
    except Malformed as error:
        raise _damaged(str(error)) from error
    except RecursionError as error:
        raise _damaged("its content is nested too deeply") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise _damaged("its content is not that of a record") from error


def _damaged(cause: str) -> Unreadable:
    return Unreadable(f"the record is damaged ({cause}); delete it to continue without it")


def _array(tensor: dict[str, Any]) -> np.ndarray:
    array = np.frombuffer(bytearray(tensor["data"]), _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    # NumPy has no bfloat16, which is the upper half of a float32.
    return (array.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else array
