"""The causal convolutions of hybrid models, and the boundaries of documents in those models."""
