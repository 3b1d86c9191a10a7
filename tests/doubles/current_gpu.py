"""Whether code has made its tensor's GPU the current one, on a machine that need not have two."""

import threading
from unittest import mock

_chosen = threading.local()


def watch():
    """A patch of ``torch.cuda.device``, and so of ``device_of``. A thread has its own current GPU."""
    import torch

    enter, leave = torch.cuda.device.__enter__, torch.cuda.device.__exit__

    def entered(self):
        _chosen.depth = getattr(_chosen, "depth", 0) + 1
        return enter(self)

    def left(self, *error):
        _chosen.depth -= 1
        return leave(self, *error)

    return mock.patch.multiple(torch.cuda.device, __enter__=entered, __exit__=left)


def is_chosen():
    return getattr(_chosen, "depth", 0) > 0
