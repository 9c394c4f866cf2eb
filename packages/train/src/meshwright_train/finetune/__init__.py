"""Fine-tuning a Hugging Face model: the data, the run's folder and the commands."""
