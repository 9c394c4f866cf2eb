"""Tells a command that was typed into `srun --pty bash` from one that srun started in every task.

The variables do not: the shell has those of a step of N tasks, and an srun inside it passes SLURM_PTY_PORT on.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePath

import psutil

_SHELL = re.compile(r"-?(a|ba|c|da|fi|k|tc|z)?sh")
_OPTIONS_WITH_VALUES = ("--rcfile", "--init-file", "-o", "-O")


def is_in_interactive_shell(environ: Mapping[str, str]) -> bool:
    """Whether this process was started from the prompt of `srun --pty`.

    Only task 0 has the terminal. The other tasks' shells have read nothing, and have ended.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    if "SLURM_TASK_PID" not in environ or hasattr(sys, "ps1"):
        return True
    for process in (psutil.Process(), *psutil.Process().parents()):
        with suppress(psutil.Error):
            if process.terminal() and _is_prompt(process.cmdline()):
                return True
        if str(process.pid) == environ["SLURM_TASK_PID"]:
            break
    return False


def _is_prompt(command: Sequence[str]) -> bool:
    """Whether it is a shell that was given no script and no command.

    >>> [_is_prompt(line.split()) for line in ("/bin/bash -l", "-zsh", "bash --rcfile x", "bash job.sh", "sh -c x")]
    [True, True, True, False, False]
    """
    if not command or not _SHELL.fullmatch(PurePath(command[0]).name):
        return False
    return all(word.startswith("-") or previous in _OPTIONS_WITH_VALUES for previous, word in pairwise(command))
