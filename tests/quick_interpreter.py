"""Spares Triton's interpreter the work that it repeats needlessly, which is over half of its time."""

import os
from types import SimpleNamespace


def once_for_each(key, function):
    results = {}

    def remembered(argument):
        if (name := key(argument)) not in results:
            results[name] = function(argument)
        return results[name]

    return remembered


def pytest_sessionstart():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    try:
        from triton.runtime import interpreter
    except ModuleNotFoundError:
        return

    # It redoes each integer operation in 64 bits, for an assertion that it then skips.
    if not interpreter.interpreter_builder.options.debug:
        vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False

    # It patches all of triton.language again for every call of a helper. Triton 3.2 never undoes that either.
    patch_language = interpreter._patch_lang

    def patch_for_good(function):
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = once_for_each(lambda function: function, patch_for_good)
    # It builds a table of all dtypes to look up one.
    interpreter._get_np_dtype = once_for_each(lambda dtype: dtype.name, interpreter._get_np_dtype)
