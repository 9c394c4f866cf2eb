from .errors import PreemptionError as PreemptionError
from .errors import ResourceError as ResourceError
from .local import LocalExecutor as LocalExecutor
from .ray import RayExecutor as RayExecutor
from .slurm import SlurmExecutor as SlurmExecutor

__version__: str
