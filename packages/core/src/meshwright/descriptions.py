"""What hooks return: light records that point to an implementation without importing it."""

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

STAGES = ("kernels", "quantization", "adapters", "precision", "recomputation", "compilation", "sharding")


@dataclass(frozen=True)
class Description:
    """Something that a plugin provides.

    `target` is the implementation, or its address as "module:attribute". `requires` names the
    modules that it imports, and `unavailable` may give any other reason why it cannot run here.
    """

    name: str
    target: Any
    _: KW_ONLY
    requires: tuple[str, ...] = ()
    unavailable: Callable[[], str | None] | None = None

    def obstacle(self) -> str | None:
        """Why this cannot run on this machine, found without importing it."""
        if missing := [module for module in self.requires if find_spec(module) is None]:
            advice = f" ({advice[0].lower()}{advice[1:]})" if (advice := how_to_install(*missing)) else ""
            return f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed{advice}"
        return self.unavailable() if self.unavailable else None


@dataclass(frozen=True)
class Choice(Description):
    """One value of a section's `name`. The target is the class that holds its options."""


@dataclass(frozen=True)
class Scheme(Description):
    """A storage, named as its URLs begin. Paths go to "file", and schemes that nobody names to "fsspec"."""


@dataclass(frozen=True, kw_only=True)
class Section(Description):
    """A section of the plan. The target is its `Options` class.

    With `choices` (a hook's kind, such as "quantizers"), the section's `name` selects a subclass
    of the target, and `default` is the name if none is given. A plan that leaves the section out
    has None for it if it is `optional`, and its defaults otherwise.

    A run is not resumed with other values in a section that `affects_result`. Turn that off for one that decides only
    speed or memory. A single key says so with `Field(json_schema_extra={"affects_result": False})`.
    """

    choices: str | None = None
    default: str | None = None
    optional: bool = False
    affects_result: bool = True


@dataclass(frozen=True, kw_only=True)
class Transform(Description):
    """A step of `prepare`, run at its `stage` if the plan has its `section`.

    The target takes a `Preparation`, checks what it can and changes nothing. It returns the
    function that does the work, which runs only after every transform has accepted the plan.
    """

    stage: str
    section: str

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise ValueError(f"The stage {self.stage!r} is not one of {', '.join(STAGES)}.")


@dataclass(frozen=True, kw_only=True)
class Strategy(Description):
    """A way to spread a model over the mesh.

    Like a transform's, the target checks and returns the function that does the work, or None if the plan does not call
    for it. It takes an `interfaces.Sharding`.

    Attributes:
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
    """A launch environment or an accelerator. Of those that are present, the highest `priority` serves."""

    priority: int = 0


@dataclass(frozen=True)
class Call:
    """What a kernel is told of a call when it is asked whether it can serve it.

    `width` is the last dimension of the first argument. `features` names the optional arguments
    in use, and the activation, kind of norm or quantizer. Attention also has `unequal_lengths`, `wider_values`,
    `narrower_values` and `narrow_softmax`. `index` is the device's, in PyTorch, where a call is not
    `plain` if it has a tensor subclass.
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
    """One op's implementation. The target takes the arguments of that op's reference.

    Of the kernels whose `declines` gives no reason, the one of highest `priority` serves. An `opaque`
    kernel is one that XLA cannot split over a mesh, such as a custom call. It is given one shard at a time.

    A `checked` kernel is held to the reference on a small input before its first use on a device, and set aside if it
    fails. Checked attention kernels of one priority are timed, and the fastest serves.
    """

    op: str
    frameworks: tuple[str, ...]
    priority: int = 0
    opaque: bool = True
    checked: bool = False
    declines: Callable[[Call], str | None] | None = None


@dataclass(frozen=True, kw_only=True)
class Command(Description):
    """A subcommand. The target is a click command; a name such as "bench finetune" nests it.

    If their group is called without a subcommand, the one of highest `rank()` runs, of those that have one.
    """

    summary: str
    rank: Callable[[], int] | None = None
