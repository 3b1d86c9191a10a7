"""Gated MLPs in transformers."""
