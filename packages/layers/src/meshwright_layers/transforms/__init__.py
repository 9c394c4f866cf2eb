"""What `prepare` does to a model, a folder for each transform."""
