"""RMSNorm in transformers."""
