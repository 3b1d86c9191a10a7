"""The head and loss of a language model in transformers."""
