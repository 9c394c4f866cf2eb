from . import ops as ops
from . import trees as trees
from .arrays import namespace as namespace
from .errors import MeshwrightError as MeshwrightError
from .errors import PluginError as PluginError
from .errors import UsageError as UsageError
from .hooks import hookimpl as hookimpl
from .plan import Plan as Plan
from .preparation import prepare as prepare
from .preparation import report as report
from .quantized import QuantizedArray as QuantizedArray
from .quantized import quantize as quantize
from .records import Record as Record
from .records import static as static
from .runtime.heartbeats import heartbeat as heartbeat
from .runtime.heartbeats import unhurried as unhurried
from .runtime.run import Run as Run
from .runtime.starting import launch as launch
from .runtime.starting import start as start
from .state_map import StateMap as StateMap

__version__: str
