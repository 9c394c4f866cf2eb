"""What plugins implement. Where a section's `name` selects a class, an instance is its own options."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from pydantic import Field, model_validator

from meshwright.arrays import Array, float_name
from meshwright.errors import UsageError
from meshwright.options import Names, Options

if TYPE_CHECKING:
    from meshwright.plan import Plan
    from meshwright.runtime.run import Run

__all__ = ["Executor", "LossScale", "Optimizer", "Policy", "Precision", "Quantizer", "Schedule", "Sharding", "Storage"]


class Quantizer(Options):
    """A weight format. Write its arithmetic against `meshwright.namespace`, for every framework.

    A weight is (..., out, in). Blocks run along `in`, inside one row, so `codes` and `scales` are
    both (..., out, n) and can be cut along the weight's own axes. With no `block_size`, a row is one block.

    The other keys are for `prepare`: the layers to quantize, and whether their weights stay dense and `train`.
    """

    name: str
    """The format. Without `[quant]`, nothing is quantized."""
    block_size: int | None = Field(gt=0)
    """How many weights share a scale. None makes each row one block."""
    targets: Names | None = Field(None, min_length=1)
    """Names of layers or of what holds them, or their last parts, with `*` for any text: `mlp`, `*_proj`.
    Absent, it is every linear layer but the head and tied ones. An untied head can be a target."""
    ignore: Names = ()
    """Layers that stay dense, named as in `targets`."""
    train: bool = False
    """Keep dense weights that train, and round them in each pass."""

    #: Whether the scales are stored as bytes that index a table of 256, one for each (out, in) matrix.
    has_scale_table: ClassVar[bool] = False

    @abstractmethod
    def quantize(self, weight: Array) -> tuple[Array, Array]:
        """The integer codes and the f32 scales of a floating weight."""

    @abstractmethod
    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        """The f32 weight that the codes and scales stand for."""

    def tabulate(self, scales: Array) -> tuple[Array, Array]:
        """For a format that has a scale table: the uint8 indices of these f32 scales, and the (..., 256) tables."""
        raise NotImplementedError


@dataclass(frozen=True)
class Policy:
    """The names of the dtypes of trained parameters, of products, and of results. Each defaults to the one before."""

    params: str = "float32"
    compute: str = ""
    output: str = ""

    def __post_init__(self) -> None:
        name = "float32"
        for key in ("params", "compute", "output"):
            object.__setattr__(self, key, name := float_name(getattr(self, key) or name))


class LossScale(Protocol):
    """What multiplies the loss, and how many steps have been skipped. A checkpoint must be able to hold it."""

    @property
    def value(self) -> Array:
        """The factor."""

    @property
    def skipped(self) -> Array:
        """The number of steps whose gradients were not finite."""

    def adjust(self, finite: Array) -> Self:
        """The scale for the next step, given whether this step's gradients were all finite."""


class Precision(Options):
    """A choice of dtypes, which may depend on the hardware."""

    name: str
    """Without `[precision]`, a model that is loaded takes `auto`, and `prepare` leaves a model's dtypes."""

    @abstractmethod
    def policy(self, *, has_bf16: bool) -> Policy:
        """The policy on a device that has bf16 products, or lacks them."""

    def first_loss_scale(self) -> LossScale | None:
        """With None, the loss is not scaled, and a step that is not finite ends the run."""
        return None

    def evaluating(self) -> AbstractContextManager[None]:
        """What a training loop enters to evaluate."""
        return nullcontext()

    def end_step(self, model: Any) -> None:
        """Called by a training loop in every process after each step, a skipped one too."""


class Optimizer(Options):
    """An update rule, for both frameworks. The loop clips the gradients before it."""

    name: str
    """The update rule."""
    lr: float = Field(2e-4, ge=0)
    """The learning rate. Where all weights of a pretrained model train, `train` takes a tenth of the default."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled from the gradient."""
    clip_norm: float = Field(1.0, ge=0)
    """The largest global gradient norm, or 0 for no clipping."""
    decay_only: Names | None = Field(None, min_length=1)
    """The weights that decay, or what holds them, as in `quant.targets`. Absent, all but biases and norms."""
    no_decay: Names = ()
    """Weights that do not decay, named as in `decay_only`."""

    @model_validator(mode="after")
    def _masks_need_decay(self) -> Self:
        if (self.decay_only or self.no_decay) and not self.weight_decay:
            raise ValueError("optimizer.decay_only and optimizer.no_decay need an optimizer.weight_decay. Set it.")
        return self

    def for_model(self, model: Any) -> Self:
        """Asked first, with a module or a tree of parameters. A rule that is not elementwise learns the layout here."""
        return self

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        """What it keeps for such a parameter, for the planner. By default, Adam's two moments in f32 or wider."""
        return 2 * math.prod(shape) * max(4, itemsize)

    @abstractmethod
    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        """A `torch.optim.Optimizer` over parameter groups that each state their `weight_decay`."""

    @abstractmethod
    def for_jax(self, lr: Array, decays: Any) -> Any:
        """An optax transformation at this rate. `decays` is a tree that marks what decays."""


class Schedule(Options):
    """How the learning rate changes over a run."""

    name: str
    """The schedule's shape."""
    warmup_steps: int = Field(0, ge=0)
    """Until then, step s has the rate `lr * s / warmup_steps`."""

    @abstractmethod
    def factor(self, step: int, steps: int) -> float:
        """What multiplies `optimizer.lr` at `step` (from 1) of `steps`, warm-up included."""


class Executor(Options):
    """Starts a run's processes, with RANK, WORLD_SIZE and MASTER_ADDR set for each."""

    name: str
    """What starts the workers. Among `local`, `ray` and `slurm`, a key that only another has gives a warning."""
    workers: int = Field(1, gt=0, le=2**16)
    """Processes: one for each GPU, TPU host or CPU device. Absent, it is what a launcher, nodes or slices give."""
    #: Whether its workers may be on other hosts, and so see other files.
    is_remote: ClassVar[bool] = False

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call the function in every worker. Return the results by rank, or stop all and raise the first error."""

    def launch(self, function: Callable[..., Any], plan: Any, *args: Any) -> list[Any]:
        """What `meshwright.launch` calls. An executor that needs to know the plan overrides it."""
        return self.run(function, plan, *args)

    def script(self, function: Callable[..., Any], plan: Any, *args: Any) -> str:
        """What `launch` would submit to a scheduler."""
        raise UsageError(
            f'The executor {self.name} submits no script. Set executor.name = "slurm", or remove --dry-run.'
        )


class Storage(ABC):
    """A folder of checkpoints, which all of a run's processes see. Several threads use it at once.

    Names are relative to the folder, with "/". Reading a file that is not there raises FileNotFoundError.
    """

    #: Whether reading a file a second time costs next to nothing. It then needs no copy while it is verified.
    is_cached: bool = False

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        self.location = location

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The files that are now under a folder, at any depth, by their whole names. Empty if there is no folder."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A whole file."""

    @abstractmethod
    def open(self, name: str, start: int, size: int) -> io.BufferedIOBase:
        """A stream that begins at that offset. At most `size` bytes will be read from it."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Make or replace a file in one step. On return it must outlast a crash. Scratch names must end in .tmp."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    def lock(self) -> Callable[[], None] | None:
        """Take a lock that ends with this process, and return what releases it.

        Raise BlockingIOError if another process has it. With None, a lease in a file serves instead.
        """
        return None


class Sharding(Protocol):
    """What a strategy works on: one model on one mesh."""

    @property
    def model(self) -> Any:
        """The module. While the strategy checks, it is as the user gave it. When it works, every other stage of
        `prepare` is done.
        """

    @property
    def framework(self) -> str:
        """Either "torch" or "jax"."""

    @property
    def plan(self) -> "Plan":
        """The whole plan."""

    @property
    def mesh(self) -> Any:
        """The `meshwright_sharding.Mesh`, with `for_torch()` and `for_jax()`."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each of the mesh's axes."""

    @property
    def run(self) -> "Run | None":
        """None while a planner asks whether the mesh could work. The strategy's work is then never called."""

    @property
    def specs(self) -> Mapping[str, tuple[tuple[str, ...], ...]]:
        """By path, the mesh axes that split each dimension of a parameter, as the partition rules decide."""

    def note(self, name: str, how: str) -> None:
        """Add a line to `meshwright.report`. How parameters are split is reported without it.

        Args:
            name: The path of a module or a parameter.
            how: What was done to it.
        """
