"""Attention and its masks in transformers."""
