from .autosave import Autosave as Autosave
from .errors import DamageError as DamageError
from .errors import SaveError as SaveError
from .errors import SignalError as SignalError
from .state import PerProcess as PerProcess
from .store import Store as Store

__version__: str
