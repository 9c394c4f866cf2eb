from .calling import triton_call as triton_call
from .interop.torch import from_cupy as from_cupy
from .interop.torch import shared_with_cupy as shared_with_cupy
from .interop.torch import to_cupy as to_cupy
from .launching import Output as Output

__version__: str
