"""The command, in a worker that is killed."""

import os
import signal

from meshwright.cli import main
from meshwright_train.finetune.engine import Engine


def killed_in_step_three(arguments):
    accumulate = Engine.accumulate
    steps = []

    def dying(engine, batch):
        steps.append(batch)
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return accumulate(engine, batch)

    Engine.accumulate = dying
    main(arguments)
