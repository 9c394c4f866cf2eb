"""The files of a Hugging Face model: where they come from, and how they are read and written."""
