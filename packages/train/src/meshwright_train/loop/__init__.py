"""The training loop: `Manager`, `Trainer`, and how they get their batches and extensions."""
