"""Online training, as in GRPO: the model samples answers on the weights that train, and learns from their rewards.

`prompts` is the dataset. `collector` samples and scores a batch's answers, `task` packs them for the engine, with the
`reference` of a KL term, and `step` takes the updates.
"""
