"""What the workers of `test_objects_by_rank.py` run."""

import meshwright as mw
from meshwright_checkpoint import Store


class Loader:
    def __init__(self, file):
        self.file = file

    def state_dict(self):
        return {"file": self.file}

    def load_state_dict(self, state):
        self.file = state["file"]


def round_trip(plan, folder):
    with mw.start(plan) as run:
        Store(folder).save(1, {"loader": Loader(run.rank)})
        loader = Loader(None)
        Store(folder).restore({"loader": loader})
    return loader.file
