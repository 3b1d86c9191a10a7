"""Mistakes that deserve a message and not a traceback."""


class UsageError(Exception):
    pass
