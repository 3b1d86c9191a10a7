"""Only known code is probed, and a probe clears only what computes our formula, as it is called."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver
from torch.nn.functional import silu
from transformers.models.gemma3 import modeling_gemma3

import rocm_accel
from tests.adapters.transformers.test_norm_and_glu import assert_as_stock, enable, mlp_of


def norm_with(helper, device):
    return type("Variant", (modeling_gemma3.Gemma3RMSNorm,), {"_norm": helper})(48).to(device)


def mlp_with(activation, device):
    module = mlp_of("llama.LlamaMLP", device)
    del module.act_fn
    module.act_fn = activation
    return module.to(device)


def scale(x, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def steeper(x):
    """The same values, through a backward of its own."""

    class Steeper(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 1.1 * grad)

    return Steeper.apply(x)


def clamped_in_fp16(x):
    return silu(x.clamp(max=2) if x.dtype == torch.float16 else x)


class Swish(nn.Module):
    """It is SiLU until it has learned."""

    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


@pytest.mark.parametrize(
    ("helper", "reason"),
    [
        (lambda self, x: x * scale(x), None),
        (lambda self, x: x * scale(x).detach(), "computes no RMSNorm"),
        (lambda self, x: steeper(x * scale(x)), "computes no RMSNorm"),
        (lambda self, x: (x * scale(x)).clamp(-5, 5), "computes no RMSNorm"),
        (lambda self, x: x.clamp(-900, 900) * scale(x.clamp(-900, 900)), "computes no RMSNorm"),
        (lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), "computes no RMSNorm"),
        (lambda self, x: x * torch.rsqrt(x.pow(2).mean((-2, -1), keepdim=True) + 1e-6), "computes no"),
        (lambda self, x: x * scale(x) if x.abs().max() < 1e30 else x, "looks at the values"),
        (lambda self, x: setattr(self, "last", x.shape) or x * scale(x), "changes its own attributes"),
    ],
)
def test_a_host_s_norm_that_differs_slightly_is_not_taken(device, routes, as_host_code, helper, reason):
    assert_as_stock(norm_with(helper, device), torch.randn(2, 5, 48, device=device))
    assert routes.calls("norm") == {"host" if reason else "triton": 1}
    assert reason is None or f"Variant {reason}" in routes.reasons("norm")


def test_a_user_s_norm_and_activation_run_once_for_each_call_and_never_in_a_probe(device, routes):
    seen = []
    norm = norm_with(lambda self, x: seen.append(x.shape) or x * scale(x), device)
    mlp = mlp_with(lambda x: seen.append(x.shape) or silu(x), device)
    enable()
    norm(torch.randn(3, 48, device=device)), mlp(torch.randn(3, 16, device=device))
    assert seen == [(3, 48), (3, 24)]
    assert routes.calls("norm") == routes.calls("glu") == {"host": 1}
    assert "Variant runs code that is not stock: Variant._norm comes from tests" in routes.reasons("norm")
    assert "which tests put there" in routes.reasons("glu")


def test_a_user_s_projections_are_never_probed_and_leave_the_rest_fused(device, routes):
    class Counting(nn.Linear):
        def forward(self, x):
            seen.append(x.shape)
            return super().forward(x)

    module, seen = mlp_of("llama.LlamaMLP", device), []
    module.gate_proj, module.down_proj = Counting(16, 24, device=device), Counting(24, 16, device=device)
    assert_as_stock(module, torch.randn(3, 16, device=device))
    assert (seen, routes.calls("glu")) == ([(3, 16), (3, 24)] * 2, {"triton": 1})


@pytest.mark.parametrize("owner", ["user", "host"])
@pytest.mark.parametrize("make", [Swish, lambda: steeper_silu])
def test_a_learned_activation_or_a_custom_backward_gets_stock_s_gradients(
    device, routes, request, owner, make
):
    if owner == "host":
        request.getfixturevalue("as_host_code")
    assert torch.equal(*assert_as_stock(mlp_with(make(), device), torch.randn(3, 16, device=device)))
    assert routes.calls("glu") == {"host": 1}


def steeper_silu(x):
    return steeper(silu(x))


def test_an_observer_of_torch_s_sees_the_real_values_only(device, routes):
    module = mlp_with(nn.Sequential(nn.SiLU(), observer := MinMaxObserver()), device)
    x = torch.randn(3, 16, device=device)
    enable()
    module(x)
    assert torch.equal(observer.max_val, silu(module.gate_proj(x)).max())
    assert "Sequential has tensors or layers of its own" in routes.reasons("glu")


@pytest.mark.parametrize("autocast", [False, True])
def test_a_host_s_clamp_in_fp16_is_kept_and_costs_fp32_nothing(device, routes, as_host_code, autocast):
    module, x = mlp_with(clamped_in_fp16, device), torch.randn(3, 16, device=device)
    assert_as_stock(module, x)
    assert routes.calls("glu") == {"triton": 1}
    if not autocast:
        module, x = module.half(), x.half()
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        ours = module(x)
        rocm_accel.disable()
        assert torch.equal(ours, module(x))
    assert routes.calls("glu") == {"triton": 1, "host": 1}
    assert "neither SiLU nor GELU in torch.float16" in routes.reasons("glu")
