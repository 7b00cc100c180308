"""`contiguous()` leaves a stride that a consumer of raw bytes refuses; `canonical_strides` does not."""

import torch

from trainguard import layout


def as_bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.view(torch.uint8).tolist())


def main() -> None:
    value = torch.tensor([1 + 2j]).real.contiguous()
    try:
        as_bytes(value)
    except RuntimeError as error:
        print(f"Without the guard: is_contiguous() is {value.is_contiguous()}, and yet: RuntimeError: {error}")
    buffer = layout.canonical_strides(value)
    print(f"With canonical_strides: strides {value.stride()} become {buffer.stride()}.")
    print(f"Same memory: {buffer.data_ptr() == value.data_ptr()}. Bytes: {as_bytes(buffer).hex()}.")


if __name__ == "__main__":
    main()
