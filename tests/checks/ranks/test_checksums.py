import pytest
import torch

from trainguard.distributed.checksums import FROZEN_READS, ParameterSums, PendingSums, batch_digest, bit_sum
from trainguard.inspection.batch import batch_facts


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("size", [1, 3, 6, 16])
def test_any_bit_changes_the_sum_and_the_place_in_memory_does_not(dtype, size):
    shifted = torch.arange(size + 1).to(dtype)[1:]
    usual = bit_sum(shifted.clone())
    assert bit_sum(shifted) == usual
    for bit in range(8 * shifted.nbytes):
        changed = shifted.clone()
        changed.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert bit_sum(changed) != usual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ones_and_zeros_do_not_wrap_around_to_one_sum(dtype):
    assert len({int(bit_sum(torch.full((4096,), value, dtype=dtype))) for value in (0, 1, 2)}) == 3


def test_odd_tensors_are_summed():
    for tensor in (
        torch.ones(()),
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(4, 4)[:, 1],
    ):
        assert bit_sum(tensor) != bit_sum(tensor * 3)
    assert bit_sum(torch.empty(0, 3)) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_device_gives_the_same_digest_without_a_blocking_read():
    weights = [torch.randn(1000, 64).bfloat16(), torch.randn(7), torch.randn(3).half()]
    on_device = [weight.cuda() for weight in weights]
    torch.cuda.set_sync_debug_mode("error")
    try:
        arriving = PendingSums(map(bit_sum, on_device))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert arriving.digest() == PendingSums(map(bit_sum, weights)).digest()


def test_batches_with_one_prompt_differ_by_their_images_or_their_rows():
    def digest(shade, rows=()):
        images = torch.full((2, 3, 128, 128), shade).bfloat16()
        return batch_digest(batch_facts({"input_ids": torch.ones(2, 4).long(), "pixel_values": images}, rows=rows))

    assert digest(0.5) == digest(0.5)
    assert len({digest(0.5), digest(0.25), digest(0.5, (1, 2))}) == 3
    assert batch_digest(batch_facts({"x": torch.empty(2, device="meta"), "labels": torch.ones(2).long()})) is None


def test_a_frozen_parameter_is_read_again_once_it_is_written_to_or_trained():
    sums, weight = ParameterSums(), torch.nn.Parameter(torch.ones(4), requires_grad=False)
    for _ in range(FROZEN_READS):
        kept = sums.of(weight)
    assert sums.of(weight) is kept
    weight.mul_(2)
    assert sums.of(weight) == bit_sum(weight) != kept
    weight.requires_grad_().data.mul_(2)
    assert sums.of(weight) == bit_sum(weight)
