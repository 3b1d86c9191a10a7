"""Test for the guarded AITER path of fused RoPE."""

import itertools
import unittest
from collections.abc import Callable
from unittest import mock

import torch
from apex.transformer.functional import fused_rope
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rotate(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    t, rest = t[..., : cos.shape[-1]], t[..., cos.shape[-1] :]
    first, second = t.chunk(2, -1)
    return torch.cat((t * cos + torch.cat((-second, first), -1) * sin, rest), -1)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE)


@unittest.skipUnless(getattr(fused_rope, "AITER_ROPE_BACKEND", False), "AITER RoPE is not in use")
class TestFusedRoPEAiter(unittest.TestCase):
    def check(self, t: Tensor, fused: Callable[[Tensor], Tensor], plain: Callable[[Tensor], Tensor]) -> None:
        from apex.transformer.functional.aiter_rope import AiterRope

        for dtype, summed in itertools.product((torch.float32, torch.float16, torch.bfloat16), (False, True)):
            x = t.detach().to(dtype).requires_grad_()
            # The gradient of a sum has strides of zero, which AITER does not take.
            gradient = x.new_ones(()).expand_as(x) if summed else torch.randn_like(x)
            with mock.patch.object(AiterRope, "rotate", autospec=True, side_effect=AiterRope.rotate) as aiter:
                output = fused(x)
                actual = output, *torch.autograd.grad(output, x, gradient)
            expected = plain(x.double()).to(dtype)
            torch.testing.assert_close(actual, (expected, *torch.autograd.grad(expected, x, gradient)))
            assert aiter.call_count == 2

    def test_freqs_through_the_base_class(self) -> None:
        freqs = random(8, 1, 1, 32)
        self.check(
            random(8, 2, 3, 64),
            lambda t: fused_rope.FusedRoPEFunc.apply(t, freqs, False),
            lambda t: rotate(t, freqs.cos(), freqs.sin()),
        )

    def test_cached(self) -> None:
        cos, sin = random(2, 8, 1, 1, 64)
        self.check(
            random(8, 2, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_cached(t, cos, sin, True),
            lambda t: rotate(t, cos, sin),
        )

    def test_thd(self) -> None:
        freqs, cu_seqlens = random(5, 1, 1, 64), torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
        angles = torch.cat((freqs[:3, 0], freqs[:, 0]))
        self.check(
            random(8, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs),
            lambda t: rotate(t, angles.cos(), angles.sin()),
        )

    def test_2d(self) -> None:
        by_row, by_column = random(2, 1, 2, 1, 32), random(2, 1, 4, 1, 32)
        rows, columns = by_row.repeat_interleave(4, 2), by_column.repeat(1, 1, 2, 1, 1)
        self.check(
            random(2, 8, 3, 64),
            lambda t: fused_rope.fused_apply_rotary_pos_emb_2d(t, 2, 4, *by_row, *by_column),
            lambda t: torch.cat((rotate(t[..., :32], *rows), rotate(t[..., 32:], *columns)), -1),
        )

    def test_a_short_table_is_an_error(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "freqs has 4 positions"):
            fused_rope.fused_apply_rotary_pos_emb(random(8, 2, 3, 64), random(4, 1, 1, 64))


if __name__ == "__main__":
    unittest.main()
