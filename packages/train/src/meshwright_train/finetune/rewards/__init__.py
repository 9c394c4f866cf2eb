"""The rewards of an online objective.

`functions` are those that score text, which `process` runs in a `worker` of their own, where they can be timed out.
`models` are reward models, on the run's devices. `scoring` asks them all.
"""
