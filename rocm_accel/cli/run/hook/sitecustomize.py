"""Stands in for the start-up hook where Python does not read that, then runs the module that it hides."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if os.environ.get("ROCM_ACCEL") and importlib.util.find_spec("rocm_accel"):
    import rocm_accel.startup  # noqa: F401

_hidden = importlib.machinery.PathFinder.find_spec(__name__)
if _hidden and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
