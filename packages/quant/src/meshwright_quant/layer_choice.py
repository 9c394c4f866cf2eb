"""Which linear layers a section's `targets` and `ignore` select."""

from meshwright.modules import LinearSite, linear_sites, matrix_paths, output_head
from meshwright.modules.selection import select, with_ancestors
from meshwright.preparation import Preparation


def choose_layers(preparation: Preparation, section: str, *, frozen: bool) -> tuple[list[LinearSite], dict[str, str]]:
    """The layers, and by path why the other matrices are not among them.

    A layer that stays dense rounds only when it is called. So unless they are `frozen`, that leaves out the head,
    whose weight a fused loss reads, the output layer of torch's own attention, and layers with a product of their own.
    """
    options = preparation.plan.section(section)
    everything = linear_sites(preparation.model)
    candidates = {site.path: [with_ancestors(name) for name in site.names] for site in everything}
    named, ignored = (
        {id(site.module) for site in everything if site.path in paths}  # A shared layer, in all its places.
        for key in ("targets", "ignore")
        for paths in [select(f"{section}.{key}", getattr(options, key) or (), candidates, "linear layer")]
    )
    body, reasons = preparation.body_layers(head=frozen and id(output_head(preparation.model)) in named)
    chosen = []
    for site in body:
        if id(site.module) in ignored or (options.targets and id(site.module) not in named):
            reason = f"in {section}.ignore" if id(site.module) in ignored else f"not in {section}.targets"
            reasons[site.parameter_paths()[0]] = reason
        elif not frozen and type(site.module).__name__ == "NonDynamicallyQuantizableLinear":
            reasons[site.parameter_paths()[0]] = "read by its parent, and never called"
        elif not frozen and site.layout.own_product:
            reasons[site.parameter_paths()[0]] = "multiplied by a product of its own, such as a dot_general"
        else:
            chosen.append(site)
    return chosen, {path: reasons[path] for path in sorted(reasons.keys() & matrix_paths(preparation.model))}
