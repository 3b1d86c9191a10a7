import inspect
import os
import time
from pathlib import Path

import torch

from .._version import __version__

RELEASE = tuple(map(int, __version__.split(".")[:3]))
FOLDER = Path(os.environ["AITER_JIT_DIR"])
#: The name and arguments of every kernel call.
calls = []
library = torch.library.Library("aiter", "FRAGMENT")


def build_module(md_name):
    lock = FOLDER / "build" / f"lock_{md_name}"
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.touch(exist_ok=False)
    except FileExistsError:
        if RELEASE >= (0, 1, 18):
            lock.unlink()
        while lock.exists():
            time.sleep(0.1)
        return
    try:
        with (FOLDER / "builds.log").open("a") as log:
            print(md_name, os.getpid(), file=log)
        time.sleep(float(os.environ.get("AITER_DOUBLE_BUILD_SECONDS", 0)))
        if os.environ.get("AITER_DOUBLE_KERNEL") == "backward-does-not-build" and "bwd" in md_name:
            raise RuntimeError(f"[aiter] build [{md_name}] failed")
        (FOLDER / f"{md_name}.so").write_text(f"amdhsa--{os.environ.get('GPU_ARCHS', 'native')}")
    finally:
        lock.unlink()


def get_module(md_name):
    if not (FOLDER / f"{md_name}.so").exists():
        raise ModuleNotFoundError(md_name)


def load(md_name):
    try:
        get_module(md_name)
    except ModuleNotFoundError:
        build_module(md_name)
        get_module(md_name)
    if os.environ.get("AITER_DOUBLE_KERNEL") == "aborts" and md_name != "module_aiter_core":
        os.abort()


def entry_point(name, required, optional, body, hidden=False):
    """A function of these parameters. A hidden one shows them only in the schema of a torch op."""
    Parameter = inspect.Parameter
    parameters = [Parameter(p, Parameter.POSITIONAL_OR_KEYWORD) for p in required]
    parameters += [Parameter(p, Parameter.POSITIONAL_OR_KEYWORD, default=d) for p, d in optional.items()]
    signature = inspect.Signature(parameters)

    def function(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((name, bound.arguments))
        return body(name, bound.arguments)

    if hidden:
        declared = [*(f"Tensor {p}" for p in required), *(f"Tensor? {p}=None" for p in optional)]
        library.define(f"{name}({', '.join(declared)}) -> ()")
    else:
        function.__signature__ = signature
    return function
