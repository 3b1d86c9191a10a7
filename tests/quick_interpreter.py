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


def copy_fields_instead(cls, key, own=lambda *_, **__: {}):
    """Has ``cls`` work out its fields once for each key, apart from an instance's ``own``."""
    initialise, fields = cls.__init__, {}

    def __init__(self, *args, **kwargs):
        if (name := key(*args, **kwargs)) not in fields:
            initialise(self, *args, **kwargs)
            fields[name] = {**vars(self), **dict.fromkeys(own(*args, **kwargs))}
        vars(self).update(fields[name], **own(*args, **kwargs))

    cls.__init__ = __init__


def pytest_sessionstart():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    try:
        from triton import language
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
    # It unwraps, validates and prints the same few shapes for every value.
    copy_fields_instead(language.block_type, lambda element_ty, shape: (element_ty.name, *map(repr, shape)))
    copy_fields_instead(
        language.tensor, lambda handle, type: type.name, lambda handle, type: {"handle": handle}
    )
