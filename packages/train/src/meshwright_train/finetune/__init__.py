"""Fine-tuning of a Hugging Face model, and the commands around it.

`commands/train.py` is the place to start. A `job.Job` turns a plan into a model without weights and its datasets, with
`sources`, `defaults` and `fitting`. `loading` gives it weights, and the task that joins it to one of the `objectives`.
An `engine.Engine` takes the optimizer steps, in the loop that `training` sets up.
`run_folder` writes the results, and `stored_run` and `checkpoints` decide whether a run may resume.
"""
