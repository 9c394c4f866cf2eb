from .calling import triton_call as triton_call
from .launching import Output as Output

__version__: str
