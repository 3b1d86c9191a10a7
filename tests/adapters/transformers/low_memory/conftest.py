import weakref

import pytest
import torch

from rocm_accel.adapters.transformers.low_memory import checkpoints, mlps
from rocm_accel.libraries import host_memory


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    """A tiny model's input then takes several pages, and its batch makes three tiles of uneven length."""
    monkeypatch.setattr(checkpoints, "LEAST_BYTES", 0)
    monkeypatch.setattr(host_memory, "PAGE_BYTES", 4096)
    monkeypatch.setattr(mlps, "TILE_TOKENS", 10)


@pytest.fixture
def pages(monkeypatch):
    """Gives a reference to each page that is pinned. Without a GPU, the CPU stands for one."""
    made, pin = [], host_memory.pin_page
    if not torch.cuda.is_available():
        monkeypatch.setattr(host_memory, "shares_host_memory", lambda device: False)
        pin = lambda: torch.empty(host_memory.PAGE_BYTES, dtype=torch.uint8)  # noqa: E731
        # The CPU's stream in torch 2.6 lacks these. In 2.13 they do nothing (torch/cpu/__init__.py:147-151).
        for name in {"record_event", "wait_event"} - {*dir(torch.cpu.Stream)}:
            monkeypatch.setattr(torch.cpu.Stream, name, lambda *_: None, raising=False)

    def pin_and_note():
        made.append(weakref.ref(page := pin()))
        return page

    monkeypatch.setattr(host_memory, "pin_page", pin_and_note)
    return made
