"""Sizes the sampler's KV cache to the free memory, and chooses the shapes of its steps."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from meshwright.modules import backend as module_backend
from meshwright.runtime.process_group import current_group
from meshwright.runtime.run import active
from meshwright.world import World, detect
from meshwright_layers.generation.answers import room_after
from meshwright_layers.generation.backends import backend
from meshwright_layers.generation.scheduler import CacheLayout, Shapes
from meshwright_layers.nn.caches.storage import slot_shards
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained


class _Device(NamedTuple):
    """The default batch size, and the `token_budget` and `step_cost` of `Shapes`."""

    rows: int
    token_budget: int
    step_cost: int


class Demand(NamedTuple):
    """How many prompts there are, the most tokens of one, and how many times in a row each comes."""

    prompt_count: int
    longest_prompt: int
    group_size: int = 1


_CPU = _Device(rows=64, token_budget=512, step_cost=40)
_ACCELERATOR = _Device(rows=256, token_budget=2048, step_cost=256)
# The rest is for a step's activations, and in a training run for the step that follows.
_SHARE_OF_FREE_MEMORY = 0.5
# The logits, and the copies of them that sampling makes.
_BYTES_PER_LOGIT = 5 * 4
# The width of JAX's program for short prompts, and for the remainders of long ones.
_SHORT_CHUNK = 16
_ROWS_PER_IDLE_ROW = 10


def choose_layout(model: Any, pretrained: "Pretrained", options: GenerateOptions, demand: Demand) -> CacheLayout:
    """The cache for so many prompts. It has at least one row, whatever is free. Every process must call it."""
    prompt_count, longest_prompt, group_size = demand
    decoder = backend(pretrained.framework)
    capacity = longest_prompt + room_after(longest_prompt, options, pretrained.context)
    rows = min(prompt_count, options.batch_size or _device(pretrained).rows * _global_batch_shards(pretrained))
    if not decoder.can_batch(pretrained, capacity):
        return CacheLayout(1, capacity)
    if pretrained.framework == "jax":
        capacity = _bucketed(capacity)
    cache = pretrained.plan.cache
    if (
        prompt_count == 1 and cache.name != "paged"
    ):  # There is nothing to share, and a layer with a window needs only that.
        return CacheLayout(1, capacity)

    sizes = decoder.cache_bytes(model, pretrained)
    budget = int(_SHARE_OF_FREE_MEMORY * _free_bytes(pretrained))
    row_bytes = sizes.per_row + _BYTES_PER_LOGIT * pretrained.config.get_text_config().vocab_size
    if cache.name in ("dense", "sliding"):
        return CacheLayout(_at_most(rows, budget // (row_bytes + capacity * sizes.per_token)), capacity)

    shards, _ = slot_shards()
    layout = CacheLayout(rows, capacity, page_size=_round_up(cache.page_size, shards))
    # Most prompts are shorter than the longest, so a row is worth having if an answer fits.
    rows = _at_most(rows, budget // (row_bytes + (capacity - longest_prompt) * sizes.per_token))
    affordable_pages = (budget - rows * row_bytes) // max(1, layout.page_size * sizes.per_token)
    pages_of_a_row = layout.pages_for(capacity)
    # Beyond that length, a key's rotation depends on the length of its prompt.
    shares_prefixes = not decoder.has_other_state(pretrained) and longest_prompt <= pretrained.fixed_rotary_length
    needed_pages = rows * pages_of_a_row
    if shares_prefixes:
        followers = max(0, rows - rows // group_size - 1)
        needed_pages -= followers * ((longest_prompt - 1) // layout.page_size)
    page_count = 1 + max(pages_of_a_row, _at_most(needed_pages, affordable_pages))
    return replace(layout, rows=rows, page_count=page_count, shares_prefixes=shares_prefixes)


def choose_shapes(pretrained: "Pretrained", layout: CacheLayout, longest_prompt: int) -> Shapes:
    """In PyTorch each row count of decoding is a graph to capture, and in JAX every shape is a program to compile."""
    device = _device(pretrained)
    rows = layout.rows
    is_alone = not backend(pretrained.framework).can_batch(pretrained, layout.capacity)
    whole_prompts = is_alone or longest_prompt > pretrained.fixed_rotary_length
    shapes = Shapes((rows,), device.token_budget, device.step_cost, whole_prompts=whole_prompts)

    def height(wanted: int) -> int:
        """Only a pool lets a step leave rows out."""
        if layout.page_count is None:
            return rows
        return min(rows, _round_up(max(1, wanted), _global_batch_shards(pretrained)))

    if pretrained.framework == "torch":
        heights = [1, 2, 4, 8, *range(16, rows, max(16, rows // 8)), rows]
        decode_rows = tuple(sorted(set(map(height, heights))))
        # A step of prefill is not replayed, and its Python costs more than a few rows that are idle for a while.
        return replace(shapes, decode_rows=decode_rows, admitted_together=max(1, rows // _ROWS_PER_IDLE_ROW))

    heights = [max(4, rows // divisor) for divisor in (1, 4, 16)]
    longest_prompt = _bucketed(longest_prompt)
    width = longest_prompt if whole_prompts else min(longest_prompt, device.token_budget)
    prefill = [(height(device.token_budget // (2 * width)), width)]
    if rows > 1 and width > 2 * _SHORT_CHUNK:
        prefill.insert(0, (height(device.token_budget // (4 * _SHORT_CHUNK)), _SHORT_CHUNK))
    decode_rows = tuple(sorted(set(map(height, heights))))
    return replace(shapes, decode_rows=decode_rows, prefill=tuple(prefill), longest_prompt=longest_prompt)


def _device(pretrained: "Pretrained") -> _Device:
    return _CPU if module_backend(pretrained.framework).kind_of(pretrained.device) == "cpu" else _ACCELERATOR


def _global_batch_shards(pretrained: "Pretrained") -> int:
    """In JAX one step has the rows of all devices."""
    return active.run.batch_shards if active.run is not None and pretrained.framework == "jax" else 1


def _free_bytes(pretrained: "Pretrained") -> int:
    """The least of any device. The processes of a host, and JAX's CPU devices, share its memory."""
    free_bytes = module_backend(pretrained.framework).free_bytes(pretrained.device)
    run = active.run
    if run is None or run.mesh is None:
        return free_bytes
    if _device(pretrained) is _CPU:
        devices_per_process = math.prod(run.mesh.sizes.values()) // run.size
        free_bytes //= (detect() or World()).local_size * devices_per_process
    return int(min(current_group(pretrained.framework).exchange(free_bytes)))


def _at_most(wanted: int, affordable: int) -> int:
    """If it must be less, it is a power of two, so that a little more or less free memory compiles nothing new."""
    return wanted if wanted <= affordable else 1 << (max(1, affordable).bit_length() - 1)


def _bucketed(length: int) -> int:
    """Round up to one of four sizes in each doubling, so that other prompts find the program compiled."""
    step = 1 << max(0, length.bit_length() - 3)
    return _round_up(length, max(32, step))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
