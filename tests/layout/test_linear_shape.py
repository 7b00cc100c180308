import pytest
import torch

from examples import sharded_linear
from trainguard import TrainGuardError, layout


@pytest.mark.parametrize("devices", [(), (2,), (2, 3)])
@pytest.mark.parametrize("batch", [(), (5,), (0, 7)])
def test_the_shape_is_that_of_one_linear_a_device(devices, batch):
    x, weight, bias = torch.ones(*batch, 4), torch.ones(*devices, 6, 4), torch.ones(*devices, 6)
    each = torch.nn.functional.linear(x, weight[(0,) * len(devices)], bias[(0,) * len(devices)])
    assert layout.linear_shape(x.shape, weight.shape, bias.shape, len(devices)) == (*devices, *each.shape)


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        (((5, 4), (2, 6, 4), (2, 6)), "device_dims=1"),
        (((5, 4), (4,)), "1-D weight is ambiguous"),
        (((5, 4), (2, 4), None, 1), "1-D weight after 1 device axes"),
        (((5, 4), (6, 4), ()), "0-D bias is ambiguous"),
        (((5, 4), (2, 6, 4), (3, 6), 1), "should be (2, 6)"),
        (((5, 4), (6, 4), (6, 1)), "should be (6,)"),
        (((5, 6), (6, 4)), "Transpose the weight"),
        (((), (6, 4)), "0-D input"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, text):
    with pytest.raises(TrainGuardError) as caught:
        layout.linear_shape(*shapes)
    assert text in str(caught.value)
    (finding,) = caught.value.findings
    assert finding.rule == "linear-shape-mismatch" and "test_linear_shape.py" in finding.location


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ((torch.ones(4), (6, 4)), "pass input.shape"),
        (((4,), "64"), "weight must be a sequence"),
        (((-1, 4), (6, 4)), "negative size"),
        (((4,), (6, 4), None, -1), "device_dims must"),
    ],
)
def test_bad_arguments_are_named(shapes, text):
    with pytest.raises((TypeError, ValueError), match=text):
        layout.linear_shape(*shapes)


def test_the_example(capsys):
    sharded_linear.main()
    out = capsys.readouterr().out
    assert "(2, 8, 3) in eager mode" in out and "(2, 3, 6) once exported" in out
    assert "error[declared-shape-mismatch]" in out and "error[linear-shape-mismatch]" in out
