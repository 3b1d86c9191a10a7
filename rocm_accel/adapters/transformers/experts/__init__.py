"""Mixtures of experts, through the registry of expert functions in transformers 5."""
