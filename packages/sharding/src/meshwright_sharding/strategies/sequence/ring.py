"""Ring attention (Liu et al., 2023, arXiv:2310.01889): keys and values go round while queries stay.

Under a causal mask the last device would do most of the work. So the rows are cut into 2n chunks, and
device r takes chunks r and 2n - 1 - r: then every device attends two pairs of chunks at every step.
The backward pass goes round again, so no device ever keeps another's keys.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, namespace, widen
from meshwright_sharding.collectives import Group

#: A device's chunks of one array: the early and the late one, or only one if the ring is not balanced.
_Chunks = list[Any]


def ring_attention(group: Group, on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any) -> Array:
    extras = tuple(arguments.pop(name) for name in ("segment_ids", "kv_segment_ids", "seed"))
    count = 2 if arguments["causal"] and q.shape[1] % 2 == 0 else 1
    ring = _Ring(group, on_shard, arguments | {"return_lse": True}, count, q.shape[1] // count)
    return group.with_gradient(ring.forward, ring.backward, (q, k, v), extras)


def reseed(seed: Any, salt: Any) -> Any:
    """Another dropout seed for each salt, since the mask depends only on places within a call."""
    return None if seed is None else seed ^ ((salt + 1) * 40503 & 0x7FFFFFFF)


@dataclass(frozen=True)
class _Ring:
    group: Group
    on_shard: Callable[..., Any]
    arguments: dict[str, Any]
    count: int
    length: int

    def forward(self, arrays: Any, extras: Any) -> tuple[Array, list[Array]]:
        q, k, v, segments, kv_segments = self._deal([*arrays, *extras[:2]])
        xp = namespace(q[0])

        def visit(source: Any, own: Any, other: Any, visiting: Any, state: Any) -> Any:
            attend = self._attention(source, own, other, segments, visiting[2], extras[2])
            part, part_lse = attend(_pick(q, own), _pick(visiting[0], other), _pick(visiting[1], other))
            output, lse = (_pick(chunks, own) for chunks in state)
            merged = xp.logaddexp(lse, part_lse)
            output = output * _share(lse, merged) + part * _share(part_lse, merged)
            return [_put(state[0], own, output), _put(state[1], own, merged)], []

        wide = widen(q[0][:0]).dtype
        shape = q[0].shape[:3]
        empty = [
            xp.full(size, fill, dtype=wide, device=xp.device_of(q[0]))
            for size, fill in (((*shape, v[0].shape[3]), 0.0), (shape, -math.inf))
        ]
        (output, lse), _ = self._go_round(visit, [k, v, kv_segments], [[x] * self.count for x in empty], [])
        output = [xp.astype(chunk, q[0].dtype) for chunk in output]
        return self._collect([output])[0], [*q, *k, *v, *output, *lse]

    def backward(self, saved: Any, extras: Any, d_output: Array) -> list[Array]:
        q, k, v, output, lse = self._chunked(saved)
        d_chunks, segments, kv_segments = self._deal([d_output, *extras[:2]])
        xp = namespace(d_output)

        def visit(source: Any, own: Any, other: Any, visiting: Any, dq: _Chunks) -> Any:
            attend = self._attention(source, own, other, segments, visiting[2], extras[2])
            (part, part_lse), pull_back = self.group.vjp(
                attend, _pick(q, own), _pick(visiting[0], other), _pick(visiting[1], other)
            )
            d_part = widen(_pick(d_chunks, own)) * _share(part_lse, _pick(lse, own))
            d_lse = xp.sum(d_part * (widen(part) - _pick(output, own)), axis=-1)
            added, *d_visiting = pull_back((xp.astype(d_part, part.dtype), d_lse))
            return _put(dq, own, _pick(dq, own) + added), d_visiting

        dq, dk, dv = ([xp.zeros_like(widen(chunk)) for chunk in chunks] for chunks in (q, k, v))
        dq, (dk, dv) = self._go_round(visit, [k, v, kv_segments], dq, [dk, dv])
        return self._collect([[xp.astype(chunk, d_output.dtype) for chunk in chunks] for chunks in (dq, dk, dv)])

    def _go_round(self, visit: Callable[..., Any], visiting: list[_Chunks], state: Any, sums: list[_Chunks]) -> Any:
        """Visit every pair of chunks that can attend. The `sums` follow the keys, and end at home."""
        group = self.group
        size = self.group.size

        def pass_on(arrays: list[_Chunks]) -> Callable[[], list[_Chunks]]:
            wait = group.send([chunk for chunks in arrays for chunk in chunks], lambda rank: (rank + 1) % size)
            return lambda: self._chunked(wait())

        def step(number: Any, carry: Any, first: bool = False, last: bool = False) -> Any:
            visiting, state, sums = carry
            following = (lambda: visiting) if last else pass_on(visiting)  # It travels while this step computes.
            source = (group.rank - number) % size
            pairs = (
                [(False, False), (True, False), (True, True)] if first else [(True, False), (source > group.rank,) * 2]
            )
            for own, other in pairs if self.count == 2 else [(False, False)]:
                state, added = visit(source, own, other, visiting, state)
                sums = [_put(chunks, other, _pick(chunks, other) + x) for chunks, x in zip(sums, added, strict=True)]
            return following(), state, pass_on(sums)() if sums else sums

        carry = group.loop(1, size - 1, step, step(0, (visiting, state, sums), first=True))
        return step(size - 1, carry, last=True)[1:]

    def _attention(self, source: Any, own: Any, other: Any, segments: _Chunks, kv_segments: _Chunks, seed: Any) -> Any:
        size = self.group.size
        queries, keys = (
            rank + late * (2 * size - 1 - 2 * rank) for rank, late in ((self.group.rank, own), (source, other))
        )
        arguments = self.arguments | {
            "segment_ids": _pick(segments, own),
            "kv_segment_ids": _pick(kv_segments, other),
            "q_offset": (queries - keys) * self.length,
            "seed": reseed(seed, (queries * 2 * size + keys) * 1021),
        }
        return lambda q, k, v: tuple(self.on_shard(q, k, v, **arguments))

    def _chunked(self, flat: Any) -> list[_Chunks]:
        return [list(flat[at : at + self.count]) for at in range(0, len(flat), self.count)]

    def _owners(self, half: int) -> list[int]:
        """For each device, the one that takes this half of its tokens."""
        return [min(chunk, 2 * self.group.size - 1 - chunk) for chunk in range(half, 2 * self.group.size, 2)]

    def _deal(self, arrays: list[Any]) -> list[_Chunks]:
        """Device r has chunks 2r and 2r + 1. Each device gets one even and one odd chunk."""
        if self.count == 1:
            return [[x] for x in arrays]
        halves = []
        for half in (0, 1):
            part = slice(half * self.length, (half + 1) * self.length)
            owners = self._owners(half)
            halves.append(self.group.send([None if x is None else x[:, part] for x in arrays], owners.__getitem__)())
        return [self._early_first([even, odd]) for even, odd in zip(*halves, strict=True)]

    def _collect(self, arrays: list[_Chunks]) -> list[Array]:
        """The inverse of `_deal`."""
        if self.count == 1:
            return [chunks[0] for chunks in arrays]
        ordered = list(map(self._early_first, arrays))
        halves = []
        for half in (0, 1):
            halves.append(self.group.send([chunks[half] for chunks in ordered], self._owners(half).index)())
        return [namespace(a).concat([a, b], axis=1) for a, b in zip(*halves, strict=True)]

    def _early_first(self, chunks: _Chunks) -> _Chunks:
        """Between (even, odd) and (early, late), either way: an odd device's early chunk is the odd one."""
        is_odd = self.group.rank % 2 == 1
        return [_pick(chunks, is_odd), _pick(chunks[::-1], is_odd)]


def _pick(chunks: _Chunks, late: Any) -> Any:
    if isinstance(late, bool) or chunks[0] is None:
        return chunks[late is True]
    return namespace(chunks[0]).where(late, chunks[1], chunks[0])


def _put(chunks: _Chunks, late: Any, value: Array) -> _Chunks:
    return [_pick([value, chunks[0]], late), *(_pick([chunk, value], late) for chunk in chunks[1:])]


def _share(part_lse: Array, lse: Array) -> Array:
    """The share of a query's attention that goes to a part of the keys. 0 where it sees none at all."""
    xp = namespace(lse)
    return xp.exp(part_lse - xp.where(lse == -math.inf, 0.0, lse))[..., None]
