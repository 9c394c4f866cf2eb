"""Runs SLURM's programs, such as sbatch and squeue."""

import os
import re
import subprocess

from meshwright import UsageError

# They say how to reach the controller. SLURM's other variables describe a job around this process.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def run_slurm(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    """Run a program with `script` as its input, and capture its output."""
    environ = _clean_environ(script)
    try:
        # In a session of its own, so that Ctrl-C cannot lose the id of a job that was submitted.
        return subprocess.run(
            command, input=script, env=environ, capture_output=True, text=True, start_new_session=True
        )
    except FileNotFoundError:
        raise UsageError(
            f"SLURM's {command[0]} is not installed here. Run this on a login node, or see --dry-run."
        ) from None


def _clean_environ(script: str) -> dict[str, str]:
    """Without the variables of a job around this process, or those that would overrule the script or filter a list."""
    options = [name.upper().replace("-", "_") for name in re.findall(r"(?m)^#SBATCH --([a-z-]+)", script)]
    sbatch_variables = [f"SBATCH_{name}" for name in (*options, "ERROR", "NO_REQUEUE", "WAIT")]
    dropped = ("SLURM_", "SQUEUE_", "SCANCEL_", *sbatch_variables)
    return {
        name: value for name, value in os.environ.items() if name in _KEPT_VARIABLES or not name.startswith(dropped)
    }
