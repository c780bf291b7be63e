"""All of fp4_gemv that happens before the driver is reached."""

import pytest
from pretend import Tensor

import hotforge
from hotforge import InvalidArgumentError


def refusal(error=InvalidArgumentError, **changes):
    arguments = {
        "a": Tensor(2, 64),
        "packed": Tensor(10, 32, dtype="uint8"),
        "scales": Tensor(10, 4, dtype="float8_e4m3fn"),
        "out": Tensor(2, 10),
    }
    with pytest.raises(error) as caught:
        hotforge.fp4_gemv(**arguments | changes)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": Tensor(2, 72)}, "K is 72"),
        ({"a": Tensor(1, 2, 64)}, "a is bf16 [1, 2, 64]"),
        ({"packed": Tensor(320, dtype="uint8")}, "packed is uint8 [320]"),
        ({"scales": Tensor(128, 4, dtype="uint8")}, "scales is uint8 [128, 4]"),
        ({"global_scale": Tensor(dtype="bfloat16")}, "global_scale is bf16 [1]"),
        ({"bias": Tensor(11)}, "bias is bf16 [11]"),
        ({"residual": Tensor(10)}, "residual is bf16 [10]"),
        ({"out": False}, "out is absent"),
        ({"out_dtype": "fp32"}, "drop out_dtype"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    assert message in refusal(**changes)


@pytest.mark.parametrize("name", ["global_scale", "epilogue", "activation"])
def test_wrong_types_and_unknown_keywords_are_named(name):
    assert name in refusal(TypeError, **{name: "silu"})


def test_the_global_scale_and_out_may_be_positional():
    weights = Tensor(10, 32, dtype="uint8"), Tensor(10, 4, dtype="uint8")
    with pytest.raises(InvalidArgumentError, match=r"out is bf16 \[2, 11\]"):
        hotforge.fp4_gemv(Tensor(2, 64), *weights, 0.5, Tensor(2, 11))
