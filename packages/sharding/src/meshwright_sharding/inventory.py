"""A model's weights, with what the rules ask for each. Nothing here depends on the mesh's sizes."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from meshwright import UsageError
from meshwright.arrays import dtype_name
from meshwright.experts import ExpertLayer
from meshwright.modules import LinearSite, Module, backend_of, join, linear_sites, named_state, own_map, walk
from meshwright_sharding.annotations import annotated_specs
from meshwright_sharding.logical_axes import DEFAULTS
from meshwright_sharding.options import ShardingOptions
from meshwright_sharding.partition_rules import PartitionRules, is_found
from meshwright_sharding.presets import PRESETS, preset_for, starred
from meshwright_sharding.specs import Spec

_log = logging.getLogger("meshwright.sharding")


@dataclass(frozen=True)
class Part:
    """One parameter. For each dimension of its weight's rule, `dimensions` has its own, or None."""

    role: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    dimensions: tuple[int | None, ...]


@dataclass(frozen=True)
class Weight:
    """A linear layer, as (out, in) however it is stored, or any other parameter.

    Like layers are equal, whatever their names and paths. `asked` is None for an automatic spec, and
    `flow` is the spec that the activations around a layer follow, where they stay split. tp may cut
    dimension i only at multiples of `blocks[i]`, and of `heads[i]`, where a kernel has an axis of heads.
    """

    name: str = field(compare=False)
    path: str = field(compare=False)
    paths: tuple[str, ...] = field(compare=False)
    shape: tuple[int, ...]
    stack: tuple[int, ...]
    asked: Spec | None
    parts: tuple[Part, ...]
    is_linear: bool = False
    grouped: bool = False
    blocks: tuple[int, int] = (1, 1)
    flow: Spec = ((), ())
    heads: tuple[int, int] = (1, 1)

    @cached_property
    def pattern(self) -> str:
        return starred(self.name)


class Inventory:
    """`experts` has the paths of the expert layers, and `between` of the modules that see split activations.

    `annotated` has the specs that parameters carry themselves.
    """

    def __init__(self, model: Module, options: ShardingOptions) -> None:
        backend = backend_of(model)
        self._options = options
        self._own = preset_for(model)
        self.framework = backend.NAME
        self._parameters = backend.parameters(model)
        self._state = named_state(model)
        self._stored = own_map(model)
        name = options.preset or ("none" if options.rules else "auto")
        fallback = [] if name == "none" else self._own.rules if name == "auto" else PRESETS[name].rules
        self._rules = PartitionRules([*options.rules, *fallback], min_size=options.min_size)
        self._own_rules = PartitionRules(self._own.rules)
        self.annotated = annotated_specs(model)
        self._used: set[int | None] = set()
        modules = dict(walk(model))
        self.experts = {
            path: module.expert_layers() for path, module in modules.items() if isinstance(module, ExpertLayer)
        }
        self.between = [path for path in modules if re.search(self._own.between, path)]
        self.identities = {path: parameter.identity for path, parameter in self._parameters.items()}
        self._sites = {site.path: site for site in linear_sites(model)}
        self.weights = [*map(self._layer, self._sites.values()), *self._others()]
        # Like weights by their first, without the second use of a tied one.
        self.kinds: dict[Weight, list[Weight]] = {}
        seen: set[int] = set()
        for weight in sorted(self.weights, key=lambda weight: weight.is_linear):
            members = self.kinds.setdefault(weight, [])
            if (identity := self.identities[weight.paths[0]]) not in seen:
                members.append(weight)
                seen.add(identity)

    def warn_of_idle_rules(self) -> None:
        for position, (pattern, _) in enumerate(self._options.rules):
            if position not in self._used and pattern != ".*":
                _log.warning(
                    "The partition rule %r decides nothing: it is the first match of no weight. "
                    "Biases, adapters and quantized weights follow their layer's weight, and an annotated "
                    "parameter follows no rule.",
                    pattern,
                )

    def _layer(self, site: LinearSite) -> Weight:
        layout = site.layout
        shape = layout.out_features, layout.in_features
        names = [join(name, "weight") for name in site.names]
        asked = self._of_layer(site)
        flow: Spec | None = None
        if any(is_found(re.compile(pattern), site.names[0]) for pattern in self._options.keep_split):
            flow = asked
        elif re.search(self._own.keep_split, site.names[0]):
            order = -1 if self._is_in_out(site) else 1
            flow = self._own_rules.asked(shape[::order], names[0])
            flow = flow and flow[::order]
        parent = site.path.rpartition(".")[0]
        # The three layers of the experts are cut alike, so the down layer's blocks bind them all.
        down = self._sites[join(parent, self.experts[parent][2])] if parent in self.experts else site
        block = max(parameter.block_size for parameter in down.layout.parameters.values())
        parts = tuple(
            self._part(role, site.path_of(role), (item.out_axis, item.in_axis))
            for role, item in layout.parameters.items()
        )
        return Weight(
            name=names[0],
            path=site.path,
            paths=tuple(site.parameter_paths()),
            shape=shape,
            stack=layout.stack,
            asked=asked,
            parts=parts,
            is_linear=True,
            grouped=layout.grouped,
            blocks=(1, block) if down is site else (block, 1),
            flow=flow or ((), ()),
            heads=(math.prod(layout.out_shape[1:]), math.prod(layout.in_shape[1:])),
        )

    def _others(self) -> Iterator[Weight]:
        in_layers = {path for site in self._sites.values() for path in site.parameter_paths()}
        for path, parameter in self._parameters.items():
            if path not in in_layers:
                pieces = self._state.by_live[path]
                whole = tuple(parameter.value.shape)
                lead = len(pieces[0].at)
                order = -1 if pieces[0].transposed else 1
                if path in self.annotated:
                    asked: Spec | None = _for_products(self.annotated[path][lead:])[::order]
                else:
                    names = self._asked_of([piece.name for piece in pieces])
                    asked = self._agreed([(name, self._ask(whole[lead:][::order], name)) for name in names])
                part = self._part("", path, tuple(range(lead - len(whole), 0)))
                yield Weight(
                    pieces[0].name, path, (path,), whole[lead:], whole[:lead], asked and asked[::order], (part,)
                )

    def _part(self, role: str, path: str, axes: tuple[int | None, ...]) -> Part:
        value = self._parameters[path].value
        dimensions = tuple(None if axis is None else value.ndim + axis for axis in axes)
        return Part(role, tuple(value.shape), dtype_name(value), self._parameters[path].trainable, dimensions)

    def _is_in_out(self, site: LinearSite) -> bool:
        """Whether the tensor that rules know as its `weight` is (in, out). Flax's layers have no such tensor."""
        if pieces := self._stored.by_live.get(join(site.path, "weight")):
            return site.layout.transposed != pieces[0].transposed
        return site.layout.transposed and self.framework == "torch"

    def _of_layer(self, site: LinearSite) -> Spec | None:
        """What is asked for its (out, in)."""
        layout = site.layout
        role = "weight" if "weight" in layout.parameters else "codes"
        if (own := self.annotated.get(site.path_of(role))) is not None:
            return _for_products(layout.axes_of_features(own) if role == "weight" and layout.transposed else own[-2:])
        return self._agreed([(join(name, "weight"), self._by_rule(site, name)) for name in self._asked_of(site.names)])

    def _by_rule(self, site: LinearSite, name: str) -> Spec | None:
        """A rule may call the layer's weight `weight`, or `kernel`, which is (in, out) as in Flax."""
        layout = site.layout
        weight = join(name, "weight")
        kernel = join(name, "kernel")
        position = self._rules.first(weight, kernel)
        is_own = position is not None and position < len(self._options.rules)
        is_flax = self.framework == "jax" and layout.transposed
        # A rule that fits both names means the tensor that the model has.
        if is_own and position == self._rules.first(kernel) and (is_flax or position != self._rules.first(weight)):
            outputs, inputs = layout.feature_shapes
            spec = self._ask((*inputs, *outputs), kernel)
            return spec and layout.axes_of_features((*[()] * len(layout.stack), *spec))
        order = -1 if self._is_in_out(site) else 1
        spec = self._ask((layout.out_features, layout.in_features)[::order], weight)
        return spec and spec[::order]

    def _asked_of(self, names: Sequence[str]) -> Sequence[str]:
        """Our own rules treat a stack's layers alike."""
        return names if self._options.rules else names[:1]

    def _ask(self, shape: tuple[int, ...], name: str) -> Spec | None:
        position = self._rules.first(name)
        self._used.add(position)
        is_ours = position is not None and position >= len(self._options.rules)
        return ((),) if is_ours and len(shape) == 1 else self._rules.asked(shape, name)

    def _agreed(self, specs: list[tuple[str, Spec | None]]) -> Spec | None:
        first, wanted = specs[0]
        for name, spec in specs:
            if spec != wanted:
                raise UsageError(
                    f"The partition rules split {first} and {name} differently, but they are in one "
                    "stack. Give them the same spec."
                )
        return wanted


def _for_products(spec: Spec) -> Spec:
    """Of an annotation, the axes by which `prepare` splits a weight. The parameter itself lies as it says in full."""
    usable = ("fsdp", "tp", *(name for name, axes in DEFAULTS.items() if axes == ("tp",)))
    return tuple(tuple(axis for axis in axes if axis in usable) for axes in spec)
