"""Descriptions, which hooks return: light records that point to an implementation without importing it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from typing import Any

from meshwright.installing import how_to_install

__all__ = [
    "Call",
    "Candidate",
    "Choice",
    "Command",
    "Description",
    "Kernel",
    "Scheme",
    "Section",
    "Strategy",
    "Transform",
]

#: The stages of `prepare`, in order. "recomputation" is gradient checkpointing.
STAGES = ("kernels", "quantization", "adapters", "precision", "recomputation", "compilation", "sharding")


@dataclass(frozen=True)
class Description:
    """Base class of everything that a plugin provides.

    Attributes:
        name: What users call it.
        target: The implementation, or its address as "module:attribute", which is imported on first use.
        requires: The modules that it imports. It cannot run where one is missing.
        unavailable: Returns any other reason why it cannot run here, or None.
    """

    name: str
    target: Any
    _: KW_ONLY
    requires: tuple[str, ...] = ()
    unavailable: Callable[[], str | None] | None = None

    def obstacle(self) -> str | None:
        """Why this cannot run on this machine, or None if it can. The implementation is not imported."""
        missing = [module for module in self.requires if find_spec(module) is None]
        if not missing:
            return self.unavailable() if self.unavailable else None
        verb = "is" if len(missing) == 1 else "are"
        reason = f"{' and '.join(missing)} {verb} not installed"
        if advice := how_to_install(*missing):
            reason += f" ({advice[0].lower()}{advice[1:]})"
        return reason


@dataclass(frozen=True)
class Choice(Description):
    """One value of a section's `name`, such as a quantizer or an optimizer.

    Attributes:
        name: That value.
        target: The class that holds its options and implements it, or the class's address.
        requires: As in `Description`.
        unavailable: As in `Description`.
    """


@dataclass(frozen=True)
class Scheme(Description):
    """A storage for checkpoints, chosen by the scheme of a URL.

    Attributes:
        name: The scheme, such as "s3". Paths go to "file", and schemes that nobody names to "fsspec".
        target: A subclass of `interfaces.Storage`, or its address.
        requires: As in `Description`.
        unavailable: As in `Description`.
    """


@dataclass(frozen=True, kw_only=True)
class Section(Description):
    """A section of the plan.

    Attributes:
        name: Its name in the plan.
        target: Its `Options` class, or the class's address.
        requires: As in `Description`.
        unavailable: As in `Description`.
        choices: A hook's kind, such as "quantizers". The section's key `name` then selects a subclass of the target.
        default: With `choices`, the name if the plan gives none.
        optional: Whether a plan that leaves the section out has None for it, rather than its defaults.
        affects_result: Whether a run refuses to resume with other values in it. Turn that off for a section that
            decides only speed or memory. A single key says so with `Field(json_schema_extra={"affects_result":
            False})`.
    """

    choices: str | None = None
    default: str | None = None
    optional: bool = False
    affects_result: bool = True


@dataclass(frozen=True, kw_only=True)
class Transform(Description):
    """A model transform: one step of `prepare`, such as adding LoRA adapters.

    Attributes:
        name: What `meshwright plugins` calls it.
        target: A function of a `Preparation`, or its address. It checks what it can and changes nothing. It returns
            the function that does the work, which runs only after every transform has accepted the plan.
        requires: As in `Description`.
        unavailable: As in `Description`.
        stage: When it runs. In order: "kernels", "quantization", "adapters", "precision", "recomputation" (gradient
            checkpointing), "compilation" and "sharding".
        section: It runs only if the plan has this section.
    """

    stage: str
    section: str

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise ValueError(f"The stage {self.stage!r} is not one of {', '.join(STAGES)}.")


@dataclass(frozen=True, kw_only=True)
class Strategy(Description):
    """A sharding strategy: a way to distribute a model over the mesh, such as FSDP or tensor parallelism.

    Attributes:
        name: What `meshwright plugins` and `testing.check_strategy` call it.
        target: A function of an `interfaces.Sharding`, or its address. Like a transform's, it checks, and returns the
            function that does the work, or None if the plan does not call for it.
        requires: As in `Description`.
        unavailable: As in `Description`.
        axis: A mesh axis of its own. It becomes a key of [mesh], and partition rules can name it.
        before: The axis that its own lies just outside of. By default it is the outermost, on the slowest links. With
            None it is the innermost.
        order: The lowest works first.
    """

    axis: str | None = None
    before: str | None = "dp"
    order: int = 0


@dataclass(frozen=True, kw_only=True)
class Candidate(Description):
    """A launch environment or an accelerator, which is detected rather than named.

    Attributes:
        name: What users call it. An accelerator's is a value of the plan's `device`.
        target: A launch environment's function, or an accelerator's class, or the address of either.
        requires: As in `Description`.
        unavailable: As in `Description`.
        priority: Of those that are present, the highest serves.
    """

    priority: int = 0


@dataclass(frozen=True)
class Call:
    """A kind of call of an op: what a kernel is told when it is asked whether it can serve it.

    Attributes:
        op: The op's name.
        framework: "numpy", "torch" or "jax".
        device: The kind of device, such as "cpu", "cuda" or "tpu".
        dtype: The name of the first argument's dtype.
        width: The last dimension of the first argument.
        features: The optional arguments in use, and the activation, kind of norm or quantizer. Attention also has
            `unequal_lengths`, `wider_values`, `narrower_values` and `narrow_softmax`.
        index: The device's index, in PyTorch.
        plain: False if an argument is of a tensor subclass, in PyTorch.
    """

    op: str
    framework: str
    device: str
    dtype: str
    width: int
    features: frozenset[str]
    index: int = 0
    plain: bool = True


@dataclass(frozen=True, kw_only=True)
class Kernel(Description):
    """A kernel: one implementation of one op.

    Attributes:
        name: What `implementation=` and the plan's [kernels] call it.
        target: A function with the arguments and results of the op's reference, or its address. Attention's
            `branch_ids` and `positions`, each with its `kv_` counterpart, are passed only when they are in use. A
            function that does not name them among its parameters declines those calls.
        requires: As in `Description`.
        unavailable: As in `Description`.
        op: The op's name.
        frameworks: Those of "numpy", "torch" and "jax" whose arrays it takes.
        priority: Of the kernels that do not decline a call, the highest serves.
        opaque: Whether XLA cannot split it over a mesh, as with a custom call. It is then given one shard at a time.
        checked: Whether it is compared with the reference on a small input before its first use on a device, and set
            aside if it fails. Checked attention kernels of one priority are timed, and the fastest serves.
        declines: Returns the reason why it cannot serve a kind of call, or None if it can.
    """

    op: str
    frameworks: tuple[str, ...]
    priority: int = 0
    opaque: bool = True
    checked: bool = False
    declines: Callable[[Call], str | None] | None = None


@dataclass(frozen=True, kw_only=True)
class Command(Description):
    """A subcommand of `meshwright`.

    Attributes:
        name: Its words. A name such as "bench finetune" puts it into a group.
        target: A click command, or its address.
        requires: As in `Description`.
        unavailable: As in `Description`.
        summary: Its line in `--help`.
        rank: If a group is called without a subcommand, the one whose `rank()` is highest runs, of those that have
            one.
    """

    summary: str
    rank: Callable[[], int] | None = None
