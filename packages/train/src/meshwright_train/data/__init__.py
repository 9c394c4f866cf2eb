"""From a file to batches: records, documents, rows, and the order in which a run takes them."""
