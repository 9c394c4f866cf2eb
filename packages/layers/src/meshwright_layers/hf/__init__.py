"""Hugging Face models as files: their config, tokenizer and weights, on their way into a live model and out of it."""
