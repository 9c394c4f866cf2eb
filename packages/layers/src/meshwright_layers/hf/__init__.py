"""Hugging Face models as files: loads their config, tokenizer and weights into a model, and saves them from one."""
