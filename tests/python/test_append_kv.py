"""append_kv with real tensors, against plain torch."""

import itertools

import plain
import pytest
import torch

import hotforge

HEADS, KV_HEADS, DEPTH, V_DEPTH, PAGE, ROOM = 4, 2, 64, 32, 16, 48
E4M3 = torch.float8_e4m3fn
WRITTEN = "k_cache", "v_cache", "q_out", "out_q_lengths"


def arguments(device, layout, ragged=False, dtype=torch.bfloat16, cache_dtype=None, rotary=None):
    """Three sequences: one crosses a page, one runs out of room, and one is empty so far."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def new(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    counts = [20, 5, 0]
    tokens = (sum(counts) + 2,) if ragged else (3, 5)
    rows = {"dense": (3, ROOM), "slots": (5, ROOM), "pages": (9, PAGE), "ragged": (3 * ROOM,)}[layout]
    call = {"kv_lengths": ints([PAGE - 2, ROOM - 3, 0])}
    for name, depth in (("k", DEPTH), ("v", V_DEPTH)):
        call[name] = new(*tokens, KV_HEADS, 2 * depth)[..., :depth]
        call[f"{name}_cache"] = new(*rows, KV_HEADS, depth, dtype=cache_dtype or dtype)
        if cache_dtype == E4M3:
            call[f"{name}_descale"] = torch.rand(3, KV_HEADS, device=device) + 0.5
    call |= {
        "dense": {},
        "slots": {"slot_table": ints([4, 0, 2])},
        "pages": {"page_table": torch.randperm(9, device=device).int().view(3, 3)},
        "ragged": {"kv_offsets": ints([0, ROOM, 2 * ROOM, 3 * ROOM])},
    }[layout]
    call |= {"q": new(*tokens, HEADS, DEPTH), "out_q_lengths": ints([7, 7, 7])}
    if ragged:
        call["q_offsets"] = call["new_key_offsets"] = ints([0, *itertools.accumulate(counts)])
    if rotary is not None:
        angles = 7 * torch.rand(2 * ROOM, DEPTH // 4, device=device)
        call |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "q_out": new(*tokens, HEADS, DEPTH)}
        call |= rotary
    return call


def compare(call, function=hotforge.append_kv):
    expected = {name: value.clone() if name in WRITTEN else value for name, value in call.items()}
    lengths = plain.append_kv(**expected)
    assert torch.equal(function(**call), lengths)
    for name in call.keys() & WRITTEN:
        # Sums in fp32 may round either way. A copy is exact.
        exact = call[name].dtype == torch.int32 or not {"rotary_cos", "k_descale"} & call.keys()
        step = 0 if exact else torch.finfo(call[name].dtype).eps
        torch.testing.assert_close(call[name].float(), expected[name].float(), atol=step / 32, rtol=step)


@pytest.mark.parametrize(
    "layout", ["dense", "slots", pytest.param("pages", marks=pytest.mark.smoke), "ragged"]
)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("rotary", [None, {}, {"rotary_interleaved": True, "q_same_position": True}])
def test_every_cache(gpu, layout, ragged, rotary):
    compare(arguments(gpu, layout, ragged, rotary=rotary))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.float16, None), (E4M3, None), (torch.bfloat16, E4M3)]
)
@pytest.mark.parametrize("rotary", [None, {}])
def test_other_dtypes(gpu, dtype, cache_dtype, rotary):
    compare(arguments(gpu, "pages", True, dtype, cache_dtype, rotary))


def test_positions_of_its_own_and_a_plan(gpu):
    positions = torch.tensor([70, 0, 3], dtype=torch.int32, device=gpu)
    call = arguments(gpu, "dense", rotary={"rotary_positions": positions})
    compare(call, hotforge.prepare_append_kv(**call).run)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_writes_the_callers_tensors(device, backend):
    call = arguments(device, "pages", True, rotary={})
    compare(call, torch.compile(hotforge.append_kv, fullgraph=True, backend=backend))
