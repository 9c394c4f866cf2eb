"""Between each layer's rank and alpha, and PEFT's `rank_pattern` and `alpha_pattern`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from meshwright_layers.options import LoraOptions
from meshwright_layers.options.lora import pattern_matches

_T = TypeVar("_T")

_ANY_NUMBER = re.compile(r"(?<=\\\.)\d+(?=\\\.)")
_EXPERT_NUMBER = re.compile(r"(?<=experts\\\.)\d+(?=\\\.)")


def alpha_patterns(options: LoraOptions) -> dict[str, float]:
    """`alpha_pattern` as PEFT needs it, whose alpha does not follow a layer's rank."""
    patterns = dict(options.alpha_pattern)
    if options.alpha is None:
        for pattern, rank in options.rank_pattern.items():
            patterns.setdefault(pattern, 2.0 * rank)
    return patterns


def doubled(options: LoraOptions, times: int = 1) -> LoraOptions:
    """The options with twice each rank and the same scales. With `times` of -1, half each rank."""
    factor = options.divisor(2) ** times

    def alpha(value: float) -> float:
        return float(f"{value * factor:.12g}")  # So that halving undoes doubling.

    def rank(value: int) -> int:
        return max(1, int(value * 2**times))

    changes = {
        "rank": rank(options.rank),
        "alpha": alpha(options.effective_alpha),
        "rank_pattern": {pattern: rank(value) for pattern, value in options.rank_pattern.items()},
        "alpha_pattern": {pattern: alpha(value) for pattern, value in alpha_patterns(options).items()},
    }
    return options.model_copy(update=changes)


def fitting_patterns(
    values: Mapping[str, _T], default: _T, patterns: Mapping[str, _T], value_of: Callable[[str], _T]
) -> dict[str, _T]:
    """Patterns that give each name its value: those of `patterns` that match, if `value_of` shows that they do."""
    if any(value_of(name) != value for name, value in values.items()):
        return {key: value for key, value in exact_patterns(values).items() if value != default}
    return {key: value for key, value in patterns.items() if any(pattern_matches(key, name) for name in values)}


def exact_patterns(values: Mapping[str, _T]) -> dict[str, _T]:
    r"""Few patterns that give each name its value, and of which no two match one name.

    >>> exact_patterns({"h.0.q": 2, "h.1.q": 2, "h.0.v": 2, "h.1.v": 4})
    {'^h\\.\\d+\\.q': 2, '^h\\.0\\.v': 2, '^h\\.1\\.v': 4}
    """
    remaining = {f"^{re.escape(name)}": value for name, value in values.items()}
    patterns = {}
    for number in (_ANY_NUMBER, _EXPERT_NUMBER):
        groups = defaultdict(list)
        for key in remaining:
            groups[number.sub(r"\\d+", key)].append(key)
        for pattern, keys in groups.items():
            if len({remaining[key] for key in keys}) == 1:
                for key in keys:
                    patterns[pattern] = remaining.pop(key)
    return patterns | remaining
