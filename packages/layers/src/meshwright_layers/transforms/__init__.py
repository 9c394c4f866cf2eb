"""The transforms that `prepare` applies to a model, a file or folder for each."""
