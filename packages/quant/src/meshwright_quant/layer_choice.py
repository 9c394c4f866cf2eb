"""Which linear layers a section's `targets` and `ignore` select."""

from collections.abc import Collection, Sequence

from meshwright.modules import LinearSite, Module, linear_sites, matrix_paths, output_head, submodule
from meshwright.modules.selection import select, with_ancestors
from meshwright.preparation import Preparation


def choose_layers(preparation: Preparation, section: str, *, frozen: bool) -> tuple[list[LinearSite], dict[str, str]]:
    """The layers that a section selects, and by path why the other matrices are not among them.

    A layer that stays dense rounds only when it is called. So unless they are `frozen`, that leaves out the head,
    whose weight a fused loss reads, the output layer of torch's own attention, and layers with a matmul of their own.
    """
    options = preparation.plan.section(section)
    targeted = _matching_layers(preparation.linear_sites(), f"{section}.targets", options.targets)
    ignored = _matching_layers(linear_sites(preparation.model), f"{section}.ignore", options.ignore, preparation.absent)

    def reason_to_skip(site: LinearSite) -> str | None:
        if id(site.module) in ignored:
            return f"in {section}.ignore"
        if options.targets and id(site.module) not in targeted:
            return f"not in {section}.targets"
        if not getattr(options, "fused_experts", True) and _is_of_fused_experts(preparation.model, site):
            return f"of fused experts, and {section}.fused_experts is false"
        if not frozen and type(site.module).__name__ == "NonDynamicallyQuantizableLinear":
            return "read by its parent, and never called"
        if not frozen and site.layout.has_custom_matmul:
            return "multiplied by a product of its own, such as a dot_general"
        return None

    takes_head = frozen and id(output_head(preparation.model)) in targeted
    candidates, reasons = preparation.body_layers(head=takes_head)
    chosen = []
    for site in candidates:
        if reason := reason_to_skip(site):
            reasons[site.parameter_paths()[0]] = reason
        else:
            chosen.append(site)
    skipped_matrices = sorted(reasons.keys() & matrix_paths(preparation.model))
    return chosen, {path: reasons[path] for path in skipped_matrices}


def _is_of_fused_experts(model: Module, site: LinearSite) -> bool:
    """Such experts have two layers, where others have a gate, an up and a down layer."""
    parent = submodule(model, site.path.rpartition(".")[0])
    return site.layout.grouped and hasattr(parent, "expert_layers") and len(parent.expert_layers()) == 2


def _matching_layers(
    sites: list[LinearSite], key: str, patterns: Sequence[str] | None, absent: Collection[str] = ()
) -> set[int]:
    """The ids of the modules that a key's patterns name. So a shared layer is selected in all its places."""
    names_by_path = {site.path: [with_ancestors(name) for name in site.names] for site in sites}
    names_by_path |= {path: [with_ancestors(path)] for path in absent}
    paths = select(key, patterns or (), names_by_path, "linear layer")
    return {id(site.module) for site in sites if site.path in paths}
