"""Generating without us and with us, and comparing all that comes back."""

import torch

import rocm_accel
from tests.adapters.transformers.models import IS_V5, VOCABULARY
from tests.support import Routes, assert_near

PROMPT, NEW = 6, 16
CACHE = "past_key_values"


def prompts(device, form="left", rows=3, length=PROMPT, seed=1):
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    for row in range(1, rows):
        mask[row, {"left": slice(0, row % 3 * 2), "holes": slice(row, row + 2), "plain": slice(0)}[form]] = 0
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, **options):
    fixed = {
        "max_new_tokens": NEW,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    torch.manual_seed(5)
    return model.generate(**inputs, **fixed | options)


def cache_of(output):
    return output["cache"] if IS_V5 and "cache" in output else output[CACHE]


def assert_same(ours, stock, tolerance=1e-4):
    assert list(ours) == list(stock)
    assert torch.equal(ours.sequences, stock.sequences)
    assert_near(ours.logits, stock.logits, tolerance)
    assert type(cache_of(ours)) is type(cache_of(stock))
    for layer, wanted in zip(cache_of(ours).layers, cache_of(stock).layers, strict=True):
        assert (type(layer), vars(layer).keys()) == (type(wanted), vars(wanted).keys())
        if hasattr(wanted, "get_seq_length"):
            assert layer.get_seq_length() == wanted.get_seq_length()
        if getattr(wanted, "keys", None) is not None:
            # The first row has no padding, whose keys depend on the kernel.
            assert_near([layer.keys[0], layer.values[0]], [wanted.keys[0], wanted.values[0]], tolerance)
        if hasattr(wanted, "conv_states"):
            for name in vars(wanted).keys() - {"keys", "values"}:
                _assert_same_state(getattr(layer, name), getattr(wanted, name), tolerance)


def _assert_same_state(ours, stock, tolerance):
    assert type(ours) is type(stock)
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys()
        for key in stock:
            _assert_same_state(ours[key], stock[key], tolerance)
    elif isinstance(stock, torch.Tensor) and stock.is_floating_point():
        assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())
        assert_near([ours], [stock], tolerance)
    else:
        assert ours == stock


def compare(run, tolerance=1e-4, **settings):
    """``run`` generates, and leaves the model as it found it. Gives the routes of the run with us."""
    rocm_accel.disable()
    stock = run()
    rocm_accel.enable(anywhere=True, **settings)
    routes = Routes()
    assert_same(run(), stock, tolerance)
    return routes


def replayed(routes):
    return routes.calls("decode").get("graph", 0)


def at_step(number, action):
    """A logits processor that does something else than process logits."""

    def processor(tokens, scores):
        if tokens.shape[1] == PROMPT + number:
            action()
        return scores

    return [processor]
