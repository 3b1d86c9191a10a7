"""Padded batches, and comparing a step with stock's."""

import torch

import rocm_accel
from rocm_accel import registry
from tests.adapters.transformers.models import LENGTH, VOCABULARY
from tests.support import ATTENTION, Routes, assert_near

ROWS = {
    "right": ((0, LENGTH), (0, 9), (0, 3)),
    "left": ((0, LENGTH), (5, LENGTH), (11, LENGTH)),
    "both": ((2, 9), (0, 0), (0, 6), (4, 5)),
}


def enable(**options):
    """Triton's interpreter would only make these tests slow."""
    named = {"attention": ATTENTION} if torch.cuda.is_available() else dict.fromkeys(registry.OPS, "torch")
    rocm_accel.enable(**{"anywhere": True, "unpad": True, **named, **options})


def padded(form="right", device="cpu", labels=True):
    mask = torch.tensor([[int(start <= i < stop) for i in range(LENGTH)] for start, stop in ROWS[form]])
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask}
    if labels:
        inputs["labels"] = ids.masked_fill(mask == 0, -100)
        if torch.device(device).type != "cpu":
            # It is predicted from a position that sees no key, on which a GPU's kernels differ.
            inputs["labels"][:, 1:].masked_fill_(mask[:, :-1] == 0, -100)
    return {name: x.to(device) for name, x in inputs.items()}


def step(model, inputs, loss_of=lambda output: output.loss, **options):
    """The output, and what must be stock's: the loss, the logits at real tokens and all gradients."""
    model.zero_grad()
    output = model(**inputs, **options)
    (loss := loss_of(output)).backward()
    logits = output.logits.detach()
    if logits.ndim == 3:
        assert logits.isfinite().all()
        logits = logits[inputs["attention_mask"].bool()]
    return output, [loss.detach(), logits, *(p.grad.clone() for p in model.parameters() if p.requires_grad)]


def compare(model, inputs, stays=None, settings=None, tolerance=5e-5, **options):
    """Stock's output and ours. The padding must go, or else stay for this reason."""
    rocm_accel.disable()
    stock_output, stock = step(model, inputs, **options)
    enable(**settings or {})
    routes = Routes()
    output, ours = step(model, inputs, **options)
    assert routes.calls("unpad") == {"host" if stays else "packed": 1}, routes.reasons("unpad")
    assert (stays or "") in routes.reasons("unpad"), routes.reasons("unpad")
    assert output.logits.shape == stock_output.logits.shape
    assert_near(ours, stock, tolerance)
    return stock_output, output


def product_flops(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        work()
    return sum(event.flops for event in profile.events() if event.name == "aten::mm")
