"""The git patches and their sources. Without this file, mypy would take all ``module.py`` for one module."""
