"""Sharing a GPU with other libraries."""
