# mypy: disable-error-code="import-not-found, import-untyped", allow-untyped-defs
"""Test for the AITER path of fused RoPE."""

import itertools
import unittest
from unittest import mock

import torch

from apex.transformer.functional import fused_rope

DEVICE = "cuda"


def rotate(t, cos, sin):
    t, t_pass = t[..., : cos.shape[-1]], t[..., cos.shape[-1] :]
    x1, x2 = t.chunk(2, dim=-1)
    return torch.cat((t * cos + torch.cat((-x2, x1), dim=-1) * sin, t_pass), dim=-1)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def watch(kernel):
    import aiter

    return mock.patch.object(aiter, kernel, wraps=getattr(aiter, kernel))


@unittest.skipUnless(getattr(fused_rope, "AITER_ROPE_BACKEND", False), "AITER RoPE is off")
class TestFusedRoPEAiter(unittest.TestCase):
    def check(self, backward_kernel, shape, fused, unfused):
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        for dtype, summed in itertools.product(dtypes, (False, True)):
            t = randn(*shape).to(dtype).requires_grad_()
            # The gradient of a sum has strides of zero, which AITER rejects.
            grad = t.new_ones(()).expand_as(t) if summed else torch.randn_like(t)
            with watch(backward_kernel) as kernel:
                output = fused(t)
                actual = (output, *torch.autograd.grad(output, t, grad))
            output = unfused(t.double()).to(dtype)
            torch.testing.assert_close(actual, (output, *torch.autograd.grad(output, t, grad)))
            kernel.assert_called_once()

    def test_sbhd_through_the_class(self):
        freqs = randn(8, 1, 1, 32)
        self.check(
            "rope_bwd_impl",
            (8, 2, 3, 64),
            lambda t: fused_rope.FusedRoPEFunc.apply(t, freqs, False),
            lambda t: rotate(t, freqs.cos(), freqs.sin()),
        )

    def test_cached(self):
        cos, sin = randn(2, 8, 1, 1, 64)
        self.check(
            "rope_cached_bwd_impl",
            (8, 2, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_cached(t, cos, sin, True),
            lambda t: rotate(t, cos, sin),
        )

    def test_thd(self):
        cu_seqlens = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
        freqs = randn(5, 1, 1, 64)
        angles = torch.cat((freqs[:3, 0], freqs[:, 0]))
        self.check(
            "rope_thd_bwd_impl",
            (8, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs),
            lambda t: rotate(t, angles.cos(), angles.sin()),
        )

    def test_2d(self):
        tables_h, tables_w = randn(2, 1, 2, 1, 32), randn(2, 1, 4, 1, 32)
        rows, columns = tables_h.repeat_interleave(4, dim=2), tables_w.repeat(1, 1, 2, 1, 1)
        self.check(
            "rope_2d_bwd_impl",
            (2, 8, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_2d(t, 2, 4, *tables_h, *tables_w),
            lambda t: torch.cat((rotate(t[..., :32], *rows), rotate(t[..., 32:], *columns)), -1),
        )

    def test_a_short_table_gets_the_native_error(self):
        with watch("rope_fwd_impl") as kernel, self.assertRaises(RuntimeError):
            fused_rope.fused_apply_rotary_pos_emb(randn(8, 2, 3, 64), randn(4, 1, 1, 64))
        kernel.assert_not_called()

    def test_aiter_can_be_turned_off_after_import(self):
        t, freqs = randn(8, 2, 3, 64), randn(8, 1, 1, 64)
        turned_off = mock.patch.object(fused_rope, "AITER_ROPE_BACKEND", False)
        with watch("rope_fwd_impl") as kernel, turned_off:
            output = fused_rope.fused_apply_rotary_pos_emb(t, freqs)
        torch.testing.assert_close(output, rotate(t, freqs.cos(), freqs.sin()))
        kernel.assert_not_called()


if __name__ == "__main__":
    unittest.main()
