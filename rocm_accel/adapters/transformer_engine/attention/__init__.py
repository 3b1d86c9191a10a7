"""Attention in Transformer Engine."""
