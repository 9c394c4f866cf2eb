"""The parts of a transformer, written once for both frameworks. They know nothing of whole models or of files."""
