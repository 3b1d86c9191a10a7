"""What the contexts around a checkpoint's forward pass said, which its recomputation must hear again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Answer = TypeVar("Answer")
Question = Callable[[], Any]


class _Recomputation(threading.local):
    #: For each question, this holds the answer around the backward pass, and the forward's.
    answers: dict[Question, tuple[Any, Any]] | None = None


#: Code that runs in every call looks here first, which spares it two Python calls outside a recomputation.
this_thread = _Recomputation()
_questions: dict[Question, Question] = {}


def as_in_forward(question: Callable[[], Answer]) -> Callable[[], Answer]:
    """A recomputation gets its forward's answer, unless it has entered a context of its own."""

    def ask() -> Answer:
        now, answers = question(), this_thread.answers
        return (
            answers[question][1] if answers and question in answers and answers[question][0] == now else now
        )

    _questions[question] = ask
    return ask


def answers() -> dict[Question, Any]:
    return {question: ask() for question, ask in _questions.copy().items()}


@contextlib.contextmanager
def answering(in_forward: dict[Question, Any]) -> Iterator[None]:
    outer = this_thread.answers
    this_thread.answers = {question: (question(), answer) for question, answer in in_forward.items()}
    try:
        yield
    finally:
        this_thread.answers = outer


@as_in_forward
def sdpa_switches() -> tuple[bool, bool]:
    """Says whether torch's flash kernel is on, and whether its efficient one is."""
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
