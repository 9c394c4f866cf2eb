"""Interfaces that plugins implement. Where a section's `name` selects a class, an instance holds its own options."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from pydantic import Field, model_validator

from meshwright.arrays import Array, float_name
from meshwright.errors import UsageError
from meshwright.options import Names, Options

if TYPE_CHECKING:
    from meshwright.plan import Plan
    from meshwright.runtime.run import Run

__all__ = ["Executor", "LossScale", "Optimizer", "Policy", "Precision", "Quantizer", "Schedule", "Sharding", "Storage"]


class Quantizer(Options):
    """A quantization format for weights. Write its arithmetic against `meshwright.namespace`, for every framework.

    A weight is (..., out, in). Blocks run along `in`, inside one row, so `codes` and `scales` are both (..., out, n)
    and can be sharded along the weight's own axes. With no `block_size`, a row is one block.

    The other keys are for `prepare`: the layers to quantize, and whether their weights stay dense and `train`.
    """

    name: str
    """The quantization format. Without `[quant]`, nothing is quantized."""
    block_size: int | None = Field(gt=0)
    """The block size, or group size: how many weights share a scale. None makes each row one block."""
    targets: Names | None = Field(None, min_length=1)
    """The modules to quantize: names of layers or of what holds them, or their last parts, with `*` for any text:
    `mlp`, `*_proj`. Absent, it is every linear layer but the head and tied ones. An untied head can be a target."""
    ignore: Names = ()
    """Layers that stay dense, named as in `targets`."""
    fused_experts: bool = True
    """Quantize the experts that checkpoints store as two fused tensors, as gpt-oss's are."""
    train: bool = False
    """Quantization-aware training: keep dense weights that train, and round them in each pass."""

    #: Whether the scales are stored as bytes that index a table of 256, one for each (out, in) matrix.
    has_scale_table: ClassVar[bool] = False
    #: Further integer arrays, such as zero points, by name. One that has a value for each "block" is (..., out, n). One
    #: that has a value for each "column" is (..., in), and may refer to any block, so no row of scales is then sharded.
    extra_arrays: ClassVar[Mapping[str, Literal["block", "column"]]] = {}

    @abstractmethod
    def quantize(self, weight: Array) -> tuple[Array, ...]:
        """Quantize a weight.

        Args:
            weight: A floating NumPy, torch or JAX array, (..., out, in). It must not be changed.

        Returns:
            The integer codes, the f32 scales, and then the `extra_arrays` in their order.
        """

    @abstractmethod
    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        """Dequantize a weight, or a shard of one, to f32. A format with `extra_arrays` is given those too, by name.

        Args:
            codes: The integer codes, as `quantize` returns them.
            scales: The f32 scales, one for each block.
            in_features: The length of the weight's rows, whose last block may not be full.
        """

    def tabulate(self, scales: Array) -> tuple[Array, Array]:
        """Quantize the scales themselves (double quantization). Only a format that `has_scale_table` implements it.

        Args:
            scales: The f32 scales, as `quantize` returns them.

        Returns:
            Their uint8 indices, and the (..., 256) tables.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Policy:
    """A mixed-precision policy: three dtypes, by name. Each defaults to the one before.

    Attributes:
        params: The dtype of the parameters that train.
        compute: The dtype of matmuls.
        output: The dtype of results.

    >>> Policy("f32", "bf16")
    Policy(params='float32', compute='bfloat16', output='bfloat16')
    """

    params: str = "float32"
    compute: str = ""
    output: str = ""

    def __post_init__(self) -> None:
        name = "float32"
        for key in ("params", "compute", "output"):
            name = float_name(getattr(self, key) or name)
            object.__setattr__(self, key, name)


class LossScale(Protocol):
    """Protocol of a loss scale, which keeps f16 gradients from underflowing. A checkpoint must be able to hold it."""

    @property
    def value(self) -> Array:
        """The factor that multiplies the loss."""

    @property
    def skipped(self) -> Array:
        """The number of steps that were skipped, because their gradients were not finite."""

    def adjust(self, finite: Array) -> Self:
        """Return the loss scale for the next step.

        Args:
            finite: A boolean scalar: whether this step's gradients were all finite.
        """


class Precision(Options):
    """Mixed precision: a choice of dtypes, which may depend on the hardware."""

    name: str
    """Without `[precision]`, a model that is loaded takes `auto`, and `prepare` leaves a model's dtypes."""

    @abstractmethod
    def policy(self, *, has_bf16: bool) -> Policy:
        """Choose the dtypes for a device.

        Args:
            has_bf16: Whether the device has bf16 matmuls.
        """

    def first_loss_scale(self) -> LossScale | None:
        """The initial loss scale. With None, the loss is not scaled, and a step that is not finite ends the run."""
        return None

    def evaluating(self) -> AbstractContextManager[None]:
        """The context in which a training loop evaluates."""
        return nullcontext()

    def end_step(self, model: Any) -> None:
        """Called by a training loop in every process after each optimizer step, a skipped one too.

        Args:
            model: The prepared model.
        """


class Optimizer(Options):
    """The optimizer: an update rule, for both frameworks. The loop clips the gradients before it."""

    name: str
    """The optimizer's update rule."""
    lr: float = Field(2e-4, ge=0)
    """The learning rate. Where all weights of a pretrained model train, `train` takes a tenth of the default."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay, decoupled from the gradient."""
    clip_norm: float = Field(1.0, ge=0)
    """Gradient clipping: the largest global gradient norm, or 0 for no clipping."""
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
        """Specialize the options for a model, before anything else. A rule that is not elementwise reads layouts here.

        Args:
            model: A module, or a tree of parameters.
        """
        return self

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        """The size of one parameter's optimizer state, for the planner. By default, Adam's moments in f32 or wider.

        Args:
            shape: The parameter's shape.
            itemsize: The bytes of one of its elements.
        """
        return 2 * math.prod(shape) * max(4, itemsize)

    @abstractmethod
    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        """Build the `torch.optim.Optimizer`.

        Args:
            groups: Parameter groups, which each state their `weight_decay`.
        """

    @abstractmethod
    def for_jax(self, lr: Array, decays: Any) -> Any:
        """Build the optax transformation.

        Args:
            lr: The learning rate, which may be traced.
            decays: A tree of booleans that marks the parameters with weight decay.
        """


class Schedule(Options):
    """The learning rate schedule: how the rate changes over a run."""

    name: str
    """The schedule's shape."""
    warmup_steps: int = Field(0, ge=0)
    """The steps of linear warm-up. Until then, step s has the rate `lr * s / warmup_steps`."""

    @abstractmethod
    def factor(self, step: int, steps: int) -> float:
        """The factor that multiplies `optimizer.lr` at a step, warm-up included.

        Args:
            step: The optimizer step, from 1.
            steps: The number of steps in the run.
        """


class Executor(Options):
    """The executor, or launcher, which starts a run's processes with RANK, WORLD_SIZE and MASTER_ADDR set for each."""

    name: str
    """What starts the workers. Among `local`, `ray` and `slurm`, a key that only another has gives a warning."""
    workers: int = Field(1, gt=0, le=2**16)
    """The world size: one process for each GPU, TPU host or CPU device. Absent, it is what a launcher, nodes or
    slices give."""
    #: Whether its workers may be on other hosts, and so see other files.
    is_remote: ClassVar[bool] = False

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call a function in every worker. If one fails, stop them all and raise the first error.

        Args:
            function: What each worker calls.
            *args: Its arguments.

        Returns:
            The results, by rank.
        """

    def launch(self, function: Callable[..., Any], plan: "Plan", *args: Any) -> list[Any]:
        """Do `run` for `meshwright.launch`. An executor that needs to know the plan overrides it.

        Args:
            function: What each worker calls, as `function(plan, *args)`.
            plan: The run's plan.
            *args: The function's other arguments.
        """
        return self.run(function, plan, *args)

    def script(self, function: Callable[..., Any], plan: "Plan", *args: Any) -> str:
        """Return the script that `launch` would submit to a scheduler, for `--dry-run`.

        Args:
            function: As in `launch`.
            plan: As in `launch`.
            *args: As in `launch`.

        Raises:
            UsageError: This executor submits no script, as by default.
        """
        raise UsageError(
            f'The executor {self.name} submits no script. Set executor.name = "slurm", or remove --dry-run.'
        )


class Storage(ABC):
    """Checkpoint storage: a folder that all of a run's processes see. Several threads use it at once.

    Names are relative to the folder, with "/". Reading a file that is not there raises FileNotFoundError.

    Args:
        location: The folder's path or URL.
        options: The user's `storage_options`, such as an endpoint.
    """

    #: Whether reading a file a second time costs next to nothing. It then needs no copy while it is verified.
    is_cached: bool = False

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        self.location = location

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """List the files that are now under a folder, at any depth.

        Args:
            folder: A subfolder's name. By default, the storage's own folder.

        Returns:
            Their sizes in bytes, by their full names. Empty if there is no such folder.
        """

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Read a whole file.

        Args:
            name: The file's name.
        """

    @abstractmethod
    def open(self, name: str, start: int, size: int) -> io.BufferedIOBase:
        """Open a range of a file as a stream.

        Args:
            name: The file's name.
            start: The offset at which the stream begins.
            size: At most this many bytes will be read from it.
        """

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Make or replace a file atomically. On return it must outlast a crash. Scratch names must end in .tmp.

        Args:
            name: The file's name.
            chunks: Its contents, in order.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there.

        Args:
            name: The file's name.
        """

    def lock(self) -> Callable[[], None] | None:
        """Take a lock on the folder that ends with this process.

        Returns:
            The function that releases it. With None, a lease in a file serves instead.

        Raises:
            BlockingIOError: Another process has the lock.
        """
        return None


class Sharding(Protocol):
    """Protocol of what a sharding strategy works on: one model on one mesh."""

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
