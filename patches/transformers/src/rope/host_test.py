# mypy: disable-error-code="import-not-found, import-untyped", allow-untyped-defs
import unittest
from unittest import mock

from transformers import is_torch_available
from transformers.testing_utils import require_torch_gpu, torch_device
from transformers.utils.import_utils import is_env_variable_true, is_rocm_platform


if is_torch_available():
    import torch

    from transformers.integrations import aiter_rotary
    from transformers.models.cohere import modeling_cohere
    from transformers.models.llama import modeling_llama


@require_torch_gpu
@unittest.skipUnless(is_rocm_platform() and is_env_variable_true("TRANSFORMERS_USE_AITER_ROPE"), "AITER RoPE is off")
class AiterRotaryTest(unittest.TestCase):
    def compare_with_float64(self, dtype, table_rows, table_dtype):
        """Checks Llama's function in both directions, and returns whether AITER ran."""
        q, k = (torch.randn(3, 10, heads, 64, device=torch_device).to(dtype).transpose(1, 2) for heads in (4, 2))
        cos, sin = torch.randn(2, table_rows, 10, 64, device=torch_device).to(table_dtype)
        inputs = (q.requires_grad_(), k.requires_grad_())
        grads = [torch.randn(x.shape, device=torch_device).to(dtype) for x in inputs]

        def run(*args):
            outputs = [x.to(dtype) for x in modeling_llama.apply_rotary_pos_emb(*args)]
            return *outputs, *torch.autograd.grad(outputs, inputs, grads)

        aiter = aiter_rotary._import_aiter()
        with mock.patch.object(aiter, "rope_cached_2c_bwd_impl", wraps=aiter.rope_cached_2c_bwd_impl) as kernel:
            torch.testing.assert_close(run(q, k, cos, sin), run(q.double(), k.double(), cos.double(), sin.double()))
        return kernel.called

    def test_shared_positions(self):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            self.assertTrue(self.compare_with_float64(dtype, 1, dtype))

    def test_each_row_has_its_own_positions(self):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            self.assertTrue(self.compare_with_float64(dtype, 3, dtype))

    def test_tables_of_another_dtype_fall_back(self):
        self.assertFalse(self.compare_with_float64(torch.float32, 1, torch.float64))

    def test_another_pairing_is_left_alone(self):
        interleaved = modeling_cohere.apply_rotary_pos_emb
        self.assertIs(aiter_rotary._prefer_aiter(interleaved), interleaved)
