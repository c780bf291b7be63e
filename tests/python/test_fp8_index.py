"""The indexer's arguments, up to where the driver is reached."""

import pytest
from pretend import Tensor
from test_arguments import keywords_of

import hotforge
from hotforge import InvalidArgumentError

E4M3 = "float8_e4m3fn"


def positional():
    floats = {"dtype": "float32"}
    return (
        Tensor(6, 8, 64, dtype=E4M3),
        Tensor(6, 8, **floats),
        Tensor(40, 64, dtype=E4M3),
        Tensor(40, **floats),
    )


def refusal(*args, error=InvalidArgumentError, **keywords):
    with pytest.raises(error) as caught:
        hotforge.fp8_index(*args, **{"out": Tensor(6, 40, dtype="float32"), **keywords})
    return str(caught.value)


def test_every_keyword_of_the_signature_is_accepted():
    keywords = dict.fromkeys(keywords_of(hotforge.fp8_index))
    assert "key_ends" in keywords
    assert refusal(*positional(), **{**keywords, "out": Tensor(5, 40, dtype="float32")}).startswith("out is")
    assert "'mask'" in refusal(*positional(), mask="causal", error=TypeError)


def test_offsets_go_by_position_or_by_name():
    tokens, keys = Tensor(4, dtype="int32"), Tensor(3, dtype="int32")
    message = refusal(*positional(), tokens, keys)
    assert message.startswith("valid_length is int32 [4]")
    assert message == refusal(*positional(), cache_row_offsets=keys, valid_length=tokens)
    assert "multiple values" in refusal(*positional(), tokens, valid_length=tokens, error=TypeError)


def test_only_the_first_three_tensors_must_be_passed():
    assert "'k'" in refusal(*positional()[:2], error=TypeError)
    assert refusal(*positional()[:3]).startswith("k_s is absent")


@pytest.mark.parametrize("name", ["key_lengths", "key_starts", "key_ends", "page_table"])
def test_a_bad_tensor_is_refused_by_name(name):
    q, q_s, k, k_s = positional()
    keywords = {name: Tensor(7, dtype="int32")}
    if name == "page_table":
        k, k_s = Tensor(5, 16, 64, dtype=E4M3), Tensor(5, 16, dtype="float32")
        keywords["key_ends"] = Tensor(6, dtype="int32")
    assert refusal(q, q_s, k, k_s, **keywords).startswith(f"{name} is int32 [7]")


@pytest.mark.parametrize("name", ["max_seq_len", "max_num_keys"])
def test_a_negative_bound_is_refused(name):
    assert refusal(*positional(), **{name: -1}).startswith(f"{name} is -1")
