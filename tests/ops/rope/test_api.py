"""The public RoPE op on each back end. Without a GPU, our kernel runs in Triton's interpreter."""

import pytest
import torch

import rocm_accel
from tests import formulas
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    rocm_accel.enable(hosts=[], rope=request.param, strict=True)
    yield request.param
    assert routes.backends("rope") <= {request.param}


def compare(ours, formula, inputs, routes):
    routes.reset()
    before = [x.clone() for x in inputs]
    actual = results_and_gradients(ours, inputs)
    assert_as_accurate(
        actual, results_and_gradients(formula, inputs), results_and_gradients(formula, inputs, torch.float64)
    )
    assert sum(routes.calls("rope").values()) == 1
    assert all(map(torch.equal, inputs, before))


def in_layout(x, layout):
    return x.permute(["bshd".index(axis) for axis in layout])


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("columns", "rows"), [(16, None), (8, 1), (16, 3)])
def test_tables_and_layouts(backend, device, routes, layout, interleaved, columns, rows):
    q, k = (in_layout(torch.randn(3, 7, heads, 16, device=device), layout).contiguous() for heads in (4, 2))
    # Unrelated values, so that the halves differ and no identity of real tables can hide a mistake.
    cos, sin = torch.randn(2, *([rows] if rows else []), 9, columns, device=device)
    shaped = [in_layout(t.view(-1, 9, 1, columns)[:, :7], layout) for t in (cos, sin)]
    compare(
        lambda q, k: rocm_accel.rope(q, k, cos=cos, sin=sin, layout=layout, interleaved=interleaved),
        lambda q, k: [formulas.rotate(x, *shaped, interleaved) for x in (q, k)],
        (q, k),
        routes,
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("heads", "head_dim", "width"),
    [
        ((3, 1), 80, 20),
        ((12, 12), 96, 96),
        ((2, 5), 7, 2),
        ((1, 1), 128, 32),
        ((71, 1), 64, 64),
        ((40, 8), 256, 192),
    ],
)
def test_any_heads_and_widths(backend, device, routes, heads, head_dim, width, interleaved):
    q, k = (torch.randn(2, 3, count, head_dim, device=device) for count in heads)
    angles = torch.randn(3, width, device=device) * 1000
    tables = [f(angles.double())[:, None] for f in (torch.cos, torch.sin)]

    def ours(q, k):
        return rocm_accel.rope(q, k, angles=angles, rotary_dim=width, interleaved=interleaved)

    compare(ours, lambda *xs: [formulas.rotate(x, *tables, interleaved, width) for x in xs], (q, k), routes)
    assert torch.equal(ours(q, k)[0][..., width:], q[..., width:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("table_dtype", [torch.float32, None])
def test_half_precision(backend, device, routes, dtype, table_dtype):
    if backend == "triton" and dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("Triton's interpreter has no working bf16")
    x = torch.randn(2, 33, 4, 64, device=device, dtype=dtype)
    cos, sin = torch.randn(2, 33, 64, device=device, dtype=table_dtype or dtype)
    compare(
        lambda x: rocm_accel.rope(x, cos=cos, sin=sin),
        lambda x: formulas.rotate(x, cos[:, None], sin[:, None]),
        [x],
        routes,
    )


@pytest.mark.parametrize(("cp_size", "cp_rank"), [(1, 0), (2, 0), (2, 1), (4, 2)])
@pytest.mark.parametrize("offsets", [0, 3, (5, 0, 2)])
def test_offsets_and_context_parallelism(backend, device, routes, cp_size, cp_rank, offsets):
    x, angles = torch.randn(6, 3, 2, 8, device=device), torch.randn(40, 8, device=device)
    positions = formulas.local_positions(6, cp_size, cp_rank)[:, None] + torch.tensor(offsets)
    chosen = angles.double()[positions][:, :, None]
    offsets = offsets if isinstance(offsets, int) else torch.tensor(offsets, device=device)
    compare(
        lambda x: rocm_accel.rope(
            x, angles=angles, layout="sbhd", offsets=offsets, cp_size=cp_size, cp_rank=cp_rank
        ),
        lambda x: formulas.rotate(x, chosen.cos(), chosen.sin()),
        [x],
        routes,
    )


@pytest.mark.parametrize(("cp_size", "cp_rank"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("lengths", [(6,), (4, 2), (0, 2, 0, 0, 8, 4, 0), (2,) * 37])
@pytest.mark.parametrize("with_offsets", [False, True])
def test_packed(backend, device, routes, lengths, cp_size, cp_rank, with_offsets):
    q, k = (torch.randn(sum(lengths), heads, 8, device=device) for heads in (2, 1))
    angles = torch.randn(24, 4, device=device)
    starts = torch.randint(8, (len(lengths),)) * with_offsets
    positions = [
        formulas.local_positions(n, cp_size, cp_rank) + s for n, s in zip(lengths, starts, strict=True)
    ]
    chosen = angles.double()[torch.cat(positions)][:, None]
    options = {
        "cu_seqlens": torch.tensor([0, *lengths], device=device).cumsum(0).int() * cp_size,
        "offsets": starts.to(device) if with_offsets else 0,
        "cp_size": cp_size,
        "cp_rank": cp_rank,
    }
    compare(
        lambda q, k: rocm_accel.rope(q, k, angles=angles, layout="thd", **options),
        lambda q, k: [formulas.rotate(x, chosen.cos(), chosen.sin()) for x in (q, k)],
        (q, k),
        routes,
    )


def test_tokens_outside_every_sequence_are_copied(backend, device):
    x, angles = torch.randn(7, 2, 8, device=device), torch.randn(3, 8, device=device)
    out = rocm_accel.rope(x, angles=angles, layout="thd", cu_seqlens=torch.tensor([1, 4]))
    assert torch.equal(out[[0, 4, 5, 6]], x[[0, 4, 5, 6]])
    assert not torch.allclose(out[1:4], x[1:4])


@pytest.mark.parametrize("offset", [3, -1, 2**40])
def test_a_position_outside_the_table_gives_nan(backend, device, offset):
    x, angles = torch.randn(2, 2, 1, 8, device=device), torch.randn(4, 8, device=device)
    out = rocm_accel.rope(x, angles=angles, offsets=torch.tensor([0, offset], device=device))
    outside = [not 0 <= start + step < 4 for start in (0, offset) for step in range(2)]
    assert out.isnan().all(-1).flatten().tolist() == outside


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 32:],
        lambda x: x[..., ::3],
        lambda x: x[..., 1:17],
        lambda x: x[:, :, 1::2, :16],
        lambda x: x[:1, :, :, :16].expand(2, -1, -1, -1),
        lambda x: x.flatten(2)[..., :64].unflatten(2, (16, 4)).transpose(2, 3),
    ],
)
def test_any_strides(backend, device, routes, view):
    buffer = torch.randn(2, 5, 4, 48, device=device)
    cos, sin = torch.randn(16, 5, device=device).T, torch.randn(10, 32, device=device)[::2, ::2]
    compare(
        lambda buffer: rocm_accel.rope(view(buffer), buffer[:, :, :1, :16].clone(), cos=cos, sin=sin)[0],
        lambda buffer: formulas.rotate(view(buffer), cos[:, None], sin[:, None]),
        [buffer],
        routes,
    )


def test_the_same_shapes_at_another_alignment(backend, device):
    buffer, angles = torch.randn(2 * 64 + 1, device=device), torch.randn(2, 64, device=device)
    for start in (0, 1, 0):
        x = buffer[start : start + 128].view(1, 2, 1, 64)
        exact = formulas.rotate(x.double(), angles.double().cos()[:, None], angles.double().sin()[:, None])
        assert_near([rocm_accel.rope(x, angles=angles)], [exact], 1e-6)


def test_the_gradient_of_a_sum_has_no_strides(backend, device):
    x, angles = torch.randn(2, 3, 2, 8, device=device, requires_grad=True), torch.randn(3, 8, device=device)
    outs = rocm_accel.rope(x, angles=angles), formulas.rotate(x, angles.cos()[:, None], angles.sin()[:, None])
    ours, expected = (torch.autograd.grad(out.sum(), x) for out in outs)
    assert_near(ours, expected, 1e-6)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_two_to_the_31(backend, device, axis):
    # Untouched pages of this 4 GiB buffer are never committed.
    buffer = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    shape, strides = (3, 3, 3, 4), [36, 12, 4, 1]
    strides[axis] = 2**31 // (shape[axis] - 1) + 8
    x = buffer.as_strided(shape, strides).copy_(torch.randn(shape))
    angles = torch.randn(3, 4, device=device)
    assert torch.equal(rocm_accel.rope(x, angles=angles), rocm_accel.rope(x.contiguous(), angles=angles))


@needs_gpu
def test_more_than_two_to_the_31_elements(device, routes):
    x = torch.randn(524296, 1, 32, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    angles = torch.randn(524296, 128, device=device)
    out = rocm_accel.rope(x, angles=angles, layout="sbhd")
    (grad,) = torch.autograd.grad(out, x, x.detach())
    tail, chosen = x[-8:].detach().double().requires_grad_(), angles[-8:, None, None].double()
    exact = formulas.rotate(tail, chosen.cos(), chosen.sin())
    assert_near(
        [out[-8:].detach(), grad[-8:]], [exact.detach(), *torch.autograd.grad(exact, tail, tail)], 2**-8
    )
    assert routes.backends("rope") == {"triton"}


@needs_gpu
def test_the_host_never_waits_for_the_device(device, routes):
    x, angles = torch.randn(12, 2, 8, device=device, requires_grad=True), torch.randn(16, 8, device=device)
    options = {
        "cu_seqlens": torch.tensor([0, 4, 12], device=device),
        "offsets": torch.tensor([1, 2], device=device),
    }
    rocm_accel.rope(x, angles=angles, layout="thd", **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rocm_accel.rope(x, angles=angles, layout="thd", **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert routes.calls("rope") == {"triton": 2}


@pytest.mark.parametrize("learned", ["angles", "tables"])
def test_tables_get_their_gradient(backend, device, routes, learned):
    q, k, tables = (torch.randn(shape, device=device) for shape in ((2, 3, 4, 8), (2, 3, 1, 8), (2, 3, 8)))

    def ours(q, k, t):
        return rocm_accel.rope(
            q, k, **({"angles": t[0]} if learned == "angles" else {"cos": t[0], "sin": t[1]})
        )

    def formula(q, k, t):
        cos, sin = (t[0].cos(), t[0].sin()) if learned == "angles" else t
        return [formulas.rotate(x, cos[:, None], sin[:, None]) for x in (q, k)]

    compare(ours, formula, (q, k, tables), routes)


def test_second_derivatives(routes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 2, 4), (2, 4))]
    assert torch.autograd.gradgradcheck(lambda x, angles: rocm_accel.rope(x, angles=angles), inputs)
    assert routes.backends("rope") == {"torch"}
    assert "triton: " in routes.reasons("rope")


def test_a_frozen_key_stays_frozen(backend, device):
    q, k = torch.randn(2, 1, 2, 1, 8, device=device)
    q_out, k_out = rocm_accel.rope(q.requires_grad_(), k, angles=torch.randn(2, 8, device=device))
    assert (q_out.requires_grad, k_out.requires_grad) == (True, False)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_input(device, shape):
    assert (
        rocm_accel.rope(torch.randn(shape, device=device), angles=torch.randn(3, 8, device=device)).shape
        == shape
    )


def test_transforms_and_compilation_get_plain_pytorch(routes):
    x, angles = torch.randn(2, 1, 3, 2, 8), torch.randn(3, 8)
    expected = formulas.rotate(x, angles.cos()[:, None], angles.sin()[:, None])
    assert_near([torch.vmap(lambda x: rocm_accel.rope(x, angles=angles))(x)], [expected], 1e-6)
    assert "torch.func transform" in routes.reasons("rope")
    compiled = torch.compile(lambda x: rocm_accel.rope(x, angles=angles), backend="aot_eager", fullgraph=True)
    assert_near([compiled(x[0])], [expected[0]], 1e-6)


TABLE = torch.zeros(4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": [1.0]}, "q must be a tensor"),
        ({"q": torch.zeros(2, 4, 1, 8, dtype=torch.int64)}, "q must be float16"),
        ({"layout": "hsbd"}, "layout must be one of"),
        ({"layout": "thd"}, "has 3 axes"),
        ({"k": torch.zeros(2, 3, 1, 8)}, "k .* only in its number of heads"),
        ({"k": torch.zeros(2, 4, 1, 8).half()}, "k is torch.float16"),
        ({"k": torch.zeros(2, 4, 1, 8, device="meta")}, "k is on meta"),
        ({"cos": TABLE}, "either both cos and sin, or angles"),
        ({"angles": None, "cos": TABLE, "sin": TABLE[:3]}, "sin is"),
        ({"angles": TABLE[:3]}, "angles has 3 positions, but 4"),
        ({"angles": TABLE[:, :2]}, "angles has 2 columns"),
        ({"angles": TABLE[:, None, None]}, r"angles must be \[positions"),
        ({"angles": TABLE.expand(3, 4, 8)}, "tables for 3 rows"),
        ({"rotary_dim": 3}, "rotary_dim must be even"),
        ({"rotary_dim": 16}, "rotary_dim must be even and at most"),
        ({"offsets": 1}, "4 positions, but 5"),
        ({"offsets": -1}, "offsets must be at least 0"),
        ({"offsets": torch.tensor([0])}, "offsets has 1 entries for 2"),
        ({"offsets": torch.zeros(2)}, "offsets must be an int32 or int64"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "cu_seqlens needs layout='thd'"),
        ({"cp_size": 2}, "4 positions, but 8"),
        ({"cp_rank": 1}, "cp_rank must be below"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.rope(**{"q": torch.zeros(2, 4, 1, 8), "angles": TABLE, **change})
