"""Every public method and attribute of ``Tensor``, tried on a stand-in and on the real tensor."""

import warnings

import numpy as np
import torch
from torch import Tensor

#: Their results are addresses, or memory that nothing has written.
_ARBITRARY = {"data_ptr", "const_data_ptr", "__hash__", "new", "new_empty", "new_empty_strided"}
#: These belong to Python's or torch's machinery for classes.
_MACHINERY = {
    *dir(object),
    "__dict__",
    "__module__",
    "__weakref__",
    "__torch_function__",
    "__torch_dispatch__",
}
_OPERATORS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__repr__", "__str__", "__format__"}
NAMES = [
    name
    for name in dir(Tensor)
    if name in _OPERATORS or (name not in _MACHINERY and (name.endswith("__") or not name.startswith("_")))
]


def _argument_lists(make_real):
    def other():
        return make_real().detach().flip(-1)

    def index():
        return torch.zeros(make_real().shape, dtype=torch.long)

    yield from ((), (0,), (1,), (0, 1), (-1, 1, 1), (0.5,), ((1,),), (torch.float64,), ("",), (Tensor,))
    yield (other(),)
    yield (other(), other())
    yield (other() > 0, 1)
    yield (0, index())
    yield (0, index(), other())
    yield (0, torch.tensor([0]))
    yield ((torch.tensor([0]),), other()[0])
    yield (lambda x: x,)


def _plain(value):
    """As data that can be compared."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            return value.layout, _plain(value.to_dense())
        return value.dtype, value.shape, value.stride(), value.requires_grad, repr(value.tolist())
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if isinstance(value, (np.ndarray, torch.UntypedStorage, torch.TypedStorage)):
        return value.tolist()
    if isinstance(value, torch.autograd.graph.Node):
        return "a node"
    return repr(value) if isinstance(value, (int, float, complex, str, torch.dtype)) else type(value)


def _outcome(tensor, name, arguments):
    torch.default_generator.manual_seed(0)
    try:
        value = getattr(tensor, name)
        value = value(*arguments) if callable(value) else value
        return "works", name in _ARBITRARY or _plain(value), name.startswith("resize") or _plain(tensor)
    except Exception as error:
        return "raises", type(error)


def differences(make_stand_in, make_real):
    """The names for which the result, the error or the tensor's later values differ."""
    found, worked = [], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in NAMES:
            lists = zip(_argument_lists(make_real), _argument_lists(make_real), strict=True)
            # The first arguments that the real tensor accepts, or else the last.
            for for_real, for_stand_in in lists:  # noqa: B007
                if (expected := _outcome(make_real(), name, for_real))[0] == "works":
                    worked += 1
                    break
            if _outcome(make_stand_in(), name, for_stand_in) != expected:
                found.append(name)
    assert worked > len(NAMES) / 2
    return found
