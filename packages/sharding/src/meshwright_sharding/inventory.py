"""The inventory of a model's weights, with the spec that the rules request for each. It needs no mesh sizes."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from meshwright import UsageError
from meshwright.arrays import dtype_name
from meshwright.experts import ExpertLayer
from meshwright.modules import (
    LABELS,
    SCORE,
    LinearSite,
    Module,
    backend_of,
    declared_state_map,
    join,
    linear_sites,
    named_state,
    walk,
)
from meshwright.preparation import IS_CONDITIONAL
from meshwright_sharding.annotations import annotated_specs
from meshwright_sharding.logical_axes import DEFAULT_AXES
from meshwright_sharding.options import ShardingOptions
from meshwright_sharding.partition_rules import PartitionRules, matches
from meshwright_sharding.presets import PRESETS, preset_for, starred
from meshwright_sharding.specs import Spec, only_axes, transposed_if

_log = logging.getLogger("meshwright.sharding")

# The axes of an annotation by which `prepare` splits a layer's matmul. The parameter itself is stored by all of them.
_MATMUL_AXES = ("fsdp", "tp", *(name for name, axes in DEFAULT_AXES.items() if axes == ("tp",)))


@dataclass(frozen=True)
class Part:
    """One parameter of a weight, such as a layer's codes, scales or bias.

    Attributes:
        role: Its role in a `LinearLayout`. Empty outside a linear layer.
        dimensions: For each dimension of the weight, this parameter's dimension that follows it, or None.
    """

    role: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    dimensions: tuple[int | None, ...]


@dataclass(frozen=True)
class Weight:
    """A linear layer, seen as (out, in) however it is stored, or any other parameter.

    Like layers compare equal, whatever their names and paths.

    Attributes:
        name: Its name in a checkpoint, which rules match.
        path: The path of the layer or parameter in the model.
        paths: The path of each of the `parts`.
        stack: The leading dimensions of stacked layers or experts, which `shape` leaves out.
        requested: The spec that the rules or an annotation ask for. None for an automatic one.
        grouped: Whether it is a stack of experts.
        block_sizes: tp may cut dimension i only at multiples of `block_sizes[i]`, the quantization block.
        activation_spec: The spec that the activations around a layer follow, where they stay split.
        head_sizes: As `block_sizes`, where a Flax kernel has an axis of heads.
    """

    name: str = field(compare=False)
    path: str = field(compare=False)
    paths: tuple[str, ...] = field(compare=False)
    shape: tuple[int, ...]
    stack: tuple[int, ...]
    requested: Spec | None
    parts: tuple[Part, ...]
    is_linear: bool = False
    grouped: bool = False
    block_sizes: tuple[int, int] = (1, 1)
    activation_spec: Spec = ((), ())
    head_sizes: tuple[int, int] = (1, 1)

    @property
    def stacked_layers(self) -> int:
        """How many layers it stands for, if its first axis is theirs, and else 0."""
        has_layers = len(self.stack) > self.grouped
        return self.stack[0] if has_layers else 0

    @cached_property
    def pattern(self) -> str:
        """The name, with * for the numbers of layers and experts."""
        return starred(self.name)


class Inventory:
    """A model's weights, and what the partition rules request for them.

    Attributes:
        weights: The linear layers, and then all other parameters.
        kinds: Like weights, keyed by their first. The second use of a tied weight is left out.
        experts: By the path of each expert layer, the names of its linear layers. The down layer is the last.
        between: The paths of the modules between tp's layers, which see split activations.
        embeddings: By path, the modules that are tables of embeddings.
        has_conditional: Whether a pass may skip some module, as it does a vision tower.
        annotated: By path, the specs that parameters carry themselves.
        identities: By path, a number that tied parameters share.
    """

    def __init__(self, model: Module, options: ShardingOptions) -> None:
        backend = backend_of(model)
        self.framework = backend.NAME
        self._options = options
        self._model_preset = preset_for(model)
        self._is_scorer = LABELS.own(model) is not None
        self._parameters = backend.parameters(model)
        self._named_state = named_state(model)
        self._model_map = declared_state_map(model)
        self._rules = self._all_rules()
        self._model_rules = PartitionRules(self._model_preset.rules)
        self._used_rules: set[int | None] = set()
        self.annotated = annotated_specs(model)

        modules = dict(walk(model))
        self.experts = {
            path: module.expert_layers() for path, module in modules.items() if isinstance(module, ExpertLayer)
        }
        self.between = [path for path in modules if re.search(self._model_preset.between, path)]
        self.embeddings = {path: module for path, module in modules.items() if hasattr(module, "num_embeddings")}
        self.has_conditional = any(map(IS_CONDITIONAL.own, modules.values()))
        self.identities = {path: parameter.identity for path, parameter in self._parameters.items()}
        self._sites = {site.path: site for site in linear_sites(model)}
        self.weights = [*map(self._linear_weight, self._sites.values()), *self._other_weights()]
        self.kinds = self._group_like_weights()

    def warn_of_unused_rules(self) -> None:
        for position, (pattern, _) in enumerate(self._options.rules):
            if position not in self._used_rules and pattern != ".*":
                _log.warning(
                    "The partition rule %r decides nothing: it is the first match of no weight. "
                    "Biases, adapters and quantized weights follow their layer's weight, and an annotated "
                    "parameter follows no rule.",
                    pattern,
                )

    def _all_rules(self) -> PartitionRules:
        """The user's rules, and then the preset's."""
        options = self._options
        rules = list(options.rules)
        preset = options.preset or ("none" if options.rules else "auto")
        if self._is_scorer:  # Its head has a row for each label, which is too few to split.
            rules.append((rf"^{SCORE}\.weight$", ()))
        if preset == "auto":
            rules += self._model_preset.rules
        elif preset != "none":
            rules += PRESETS[preset].rules
        return PartitionRules(rules, min_size=options.min_size)

    def _group_like_weights(self) -> dict[Weight, list[Weight]]:
        kinds: dict[Weight, list[Weight]] = {}
        seen: set[int] = set()
        for weight in sorted(self.weights, key=lambda weight: weight.is_linear):
            members = kinds.setdefault(weight, [])
            identity = self.identities[weight.paths[0]]
            if identity not in seen:
                members.append(weight)
                seen.add(identity)
        return kinds

    def _linear_weight(self, site: LinearSite) -> Weight:
        layout = site.layout
        requested = self._layer_spec(site)
        parts = tuple(
            self._part(role, site.path_of(role), (parameter.out_axis, parameter.in_axis))
            for role, parameter in layout.parameters.items()
        )
        return Weight(
            name=join(site.names[0], "weight"),
            path=site.path,
            paths=tuple(site.parameter_paths()),
            shape=(layout.out_features, layout.in_features),
            stack=layout.stack,
            requested=requested,
            parts=parts,
            is_linear=True,
            grouped=layout.grouped,
            block_sizes=self._block_sizes(site),
            activation_spec=self._activation_spec(site, requested) or ((), ()),
            head_sizes=(math.prod(layout.out_shape[1:]), math.prod(layout.in_shape[1:])),
        )

    def _activation_spec(self, site: LinearSite, requested: Spec | None) -> Spec | None:
        name = site.names[0]
        if any(matches(re.compile(pattern), name) for pattern in self._options.keep_split):
            return requested
        if not re.search(self._model_preset.keep_split, name):
            return None
        spec = self._model_rules.asked(self._stored_shape(site), join(name, "weight"))
        return spec and transposed_if(self._is_in_out(site), spec)

    def _block_sizes(self, site: LinearSite) -> tuple[int, int]:
        """The experts' layers are cut alike, so the down layer's blocks bind them all."""
        parent = site.path.rpartition(".")[0]
        binding = site
        if parent in self.experts:
            down = self.experts[parent][-1]
            binding = self._sites[join(parent, down)]
        block_size = max(parameter.block_size for parameter in binding.layout.parameters.values())
        return (1, block_size) if binding is site else (block_size, 1)

    def _other_weights(self) -> Iterator[Weight]:
        in_layers = {path for site in self._sites.values() for path in site.parameter_paths()}
        for path in self._parameters:
            if path not in in_layers:
                yield self._other_weight(path)

    def _other_weight(self, path: str) -> Weight:
        pieces = self._named_state.by_live[path]
        transposed = pieces[0].transposed
        stack_ndim = len(pieces[0].at)
        full_shape = tuple(self._parameters[path].value.shape)
        shape = full_shape[stack_ndim:]
        requested: Spec | None
        if path in self.annotated:
            requested = only_axes(self.annotated[path][stack_ndim:], _MATMUL_AXES)
        else:
            names = self._names_to_match([piece.name for piece in pieces])
            stored_shape = transposed_if(transposed, shape)
            requested = _common_spec([(name, self._match(stored_shape, name)) for name in names])
            requested = requested and transposed_if(transposed, requested)
        return Weight(
            name=pieces[0].name,
            path=path,
            paths=(path,),
            shape=shape,
            stack=full_shape[:stack_ndim],
            requested=requested,
            parts=(self._part("", path, tuple(range(-len(shape), 0))),),
        )

    def _part(self, role: str, path: str, axes: tuple[int | None, ...]) -> Part:
        """`axes` count from the end."""
        parameter = self._parameters[path]
        value = parameter.value
        dimensions = tuple(None if axis is None else value.ndim + axis for axis in axes)
        return Part(role, tuple(value.shape), dtype_name(value), parameter.trainable, dimensions)

    def _is_in_out(self, site: LinearSite) -> bool:
        """Whether the tensor that rules know as the layer's `weight` is (in, out). Flax's layers have no such one."""
        if pieces := self._model_map.by_live.get(join(site.path, "weight")):
            return site.layout.transposed != pieces[0].transposed
        return site.layout.transposed and self.framework == "torch"

    def _stored_shape(self, site: LinearSite) -> tuple[int, ...]:
        return transposed_if(self._is_in_out(site), (site.layout.out_features, site.layout.in_features))

    def _layer_spec(self, site: LinearSite) -> Spec | None:
        """What is requested for the layer's (out, in)."""
        layout = site.layout
        role = "weight" if "weight" in layout.parameters else "codes"
        annotation = self.annotated.get(site.path_of(role))
        if annotation is None:
            names = self._names_to_match(site.names)
            return _common_spec([(join(name, "weight"), self._layer_spec_by_rule(site, name)) for name in names])
        is_flax_kernel = role == "weight" and layout.transposed
        features = layout.axes_of_features(annotation) if is_flax_kernel else annotation[-2:]
        return only_axes(features, _MATMUL_AXES)

    def _layer_spec_by_rule(self, site: LinearSite, name: str) -> Spec | None:
        """A rule may call the layer's weight `weight`, or `kernel`, which is (in, out) as in Flax."""
        layout = site.layout
        weight_name = join(name, "weight")
        kernel_name = join(name, "kernel")
        position = self._rules.first(weight_name, kernel_name)
        is_users_rule = position is not None and position < len(self._options.rules)
        if is_users_rule and position == self._rules.first(kernel_name):
            # A rule that fits both names means the tensor that the model has.
            has_kernel = self.framework == "jax" and layout.transposed
            if has_kernel or position != self._rules.first(weight_name):
                outputs, inputs = layout.feature_shapes
                spec = self._match((*inputs, *outputs), kernel_name)
                stack: Spec = ((),) * len(layout.stack)
                return spec and layout.axes_of_features(stack + spec)
        spec = self._match(self._stored_shape(site), weight_name)
        return spec and transposed_if(self._is_in_out(site), spec)

    def _names_to_match(self, names: Sequence[str]) -> Sequence[str]:
        """Presets treat a stack's layers alike, so without rules of the user's the first name is enough."""
        return names if self._options.rules else names[:1]

    def _match(self, shape: tuple[int, ...], name: str) -> Spec | None:
        """The first matching rule's spec. That rule then counts as used. Presets replicate vectors."""
        position = self._rules.first(name)
        self._used_rules.add(position)
        is_presets_rule = position is not None and position >= len(self._options.rules)
        if is_presets_rule and len(shape) == 1:
            return ((),)
        return self._rules.asked(shape, name)


def _common_spec(specs: list[tuple[str, Spec | None]]) -> Spec | None:
    """The one spec that all layers of a stack must have."""
    first_name, first_spec = specs[0]
    for name, spec in specs:
        if spec != first_spec:
            raise UsageError(
                f"The partition rules split {first_name} and {name} differently, but they are in one "
                "stack. Give them the same spec."
            )
    return first_spec
