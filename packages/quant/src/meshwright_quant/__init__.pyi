from .fp8.context import fp8_autocast as fp8_autocast
from .fp8.state import fp8_value_and_grad as fp8_value_and_grad
from .fp8.state import update_fp8_state as update_fp8_state
from .implicit_arrays import ImplicitArray as ImplicitArray
from .implicit_arrays import implicit as implicit
from .implicit_arrays import stand_in as stand_in
from .precision.loss_scale import LossScale as LossScale
from .precision.loss_scale import all_finite as all_finite
from .precision.policy import Policy as Policy

__version__: str
