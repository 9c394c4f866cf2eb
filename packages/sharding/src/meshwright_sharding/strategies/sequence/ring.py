"""Ring attention (Liu et al., 2023, arXiv:2310.01889): keys and values go round the devices while queries stay.

Under a causal mask the last device would do most of the work. So the load is balanced in a zigzag: a sequence is
cut into 2n chunks, and device r takes the *early* chunk r and the *late* chunk 2n - 1 - r. Then every device attends
two pairs of chunks at every step. The backward pass goes round again, so no device ever saves another's keys.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, namespace, widen
from meshwright_sharding.collectives import Group

#: A device's chunks of one array: the early and the late one, or only one if the ring is not balanced.
_Chunks = list[Any]
#: Which of a device's chunks is meant. In JAX it may be a traced boolean, as the rank is.
_IsLate = Any
_EARLY = False
_LATE = True

#: The op's arguments that have an integer for each query. They are split like the queries.
QUERY_IDS = ("segment_ids", "branch_ids", "positions")
#: Their counterparts for the keys, which travel with those.
KEY_IDS = tuple(f"kv_{name}" for name in QUERY_IDS)


def ring_attention(group: Group, on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any) -> Array:
    """This device's shard of the output. `on_shard` is the attention op on one device."""
    query_ids = [name for name in QUERY_IDS if arguments.get(name) is not None]
    key_ids = [name for name in KEY_IDS if arguments.get(name) is not None]
    extras = tuple(arguments.pop(name) for name in ("seed", *query_ids, *key_ids))
    sinks = arguments.pop("sinks")
    is_balanced = arguments["causal"] and q.shape[1] % 2 == 0
    chunk_count = 2 if is_balanced else 1
    arguments["return_lse"] = True
    ring = _Ring(group, on_shard, arguments, query_ids, key_ids, chunk_count, q.shape[1] // chunk_count)
    arrays = (q, k, v) if sinks is None else (q, k, v, widen(sinks))
    return group.custom_vjp(ring.forward, ring.backward, arrays, extras)


def reseed(seed: Any, salt: Any) -> Any:
    """Another dropout seed for each salt, since the mask depends only on positions within a call."""
    return None if seed is None else seed ^ ((salt + 1) * 40503 & 0x7FFFFFFF)


@dataclass(frozen=True)
class _Ring:
    """The two passes of ring attention.

    Their `arrays` are q, k, v and perhaps the sinks, which count as a first part of the keys whose values are zeros.
    Their `extras` are dropout's seed, and then the arrays that `query_ids` and `key_ids` name.
    """

    group: Group
    on_shard: Callable[..., Any]
    arguments: dict[str, Any]
    query_ids: list[str]
    key_ids: list[str]
    chunk_count: int
    chunk_length: int

    def forward(self, arrays: Any, extras: Any) -> tuple[Array, list[Array]]:
        seed, *ids = extras
        q, k, v, *ids = self._to_zigzag([*arrays[:3], *ids])
        sinks = arrays[3:]
        query_ids = ids[: len(self.query_ids)]
        key_ids = ids[len(self.query_ids) :]
        xp = namespace(q[0])

        def visit(source: Any, q_late: _IsLate, kv_late: _IsLate, visiting: Any, state: Any) -> Any:
            keys, values, *visiting_ids = visiting
            outputs, lses = state
            attend = self._attention(source, q_late, kv_late, query_ids, visiting_ids, seed)
            part, part_lse = attend(_pick(q, q_late), _pick(keys, kv_late), _pick(values, kv_late))
            output = _pick(outputs, q_late)
            lse = _pick(lses, q_late)
            merged_lse = xp.logaddexp(lse, part_lse)
            output = output * _softmax_share(lse, merged_lse) + part * _softmax_share(part_lse, merged_lse)
            return [_put(outputs, q_late, output), _put(lses, q_late, merged_lse)], []

        wide_dtype = widen(q[0][:0]).dtype
        device = xp.device_of(q[0])
        lse_shape = q[0].shape[:3]
        first_output = xp.full((*lse_shape, v[0].shape[3]), 0.0, dtype=wide_dtype, device=device)
        first_lse = xp.full(lse_shape, -math.inf, dtype=wide_dtype, device=device)
        if sinks:
            first_lse = xp.broadcast_to(xp.astype(sinks[0], wide_dtype), lse_shape)
        first_state = [[first_output] * self.chunk_count, [first_lse] * self.chunk_count]
        (output, lse), _ = self._go_round(visit, [k, v, *key_ids], first_state, [])
        output = [xp.astype(chunk, q[0].dtype) for chunk in output]
        (result,) = self._from_zigzag([output])
        return result, [*q, *k, *v, *output, *lse, *sinks]

    def backward(self, saved: Any, extras: Any, grad_output: Array) -> list[Array]:
        seed, *ids = extras
        q, k, v, output, lse = self._unflatten(saved[: 5 * self.chunk_count])
        sinks = saved[5 * self.chunk_count :]
        grad_chunks, *ids = self._to_zigzag([grad_output, *ids])
        query_ids = ids[: len(self.query_ids)]
        key_ids = ids[len(self.query_ids) :]
        xp = namespace(grad_output)

        def visit(source: Any, q_late: _IsLate, kv_late: _IsLate, visiting: Any, grad_q: _Chunks) -> Any:
            keys, values, *visiting_ids = visiting
            attend = self._attention(source, q_late, kv_late, query_ids, visiting_ids, seed)
            (part, part_lse), pull_back = self.group.vjp(
                attend, _pick(q, q_late), _pick(keys, kv_late), _pick(values, kv_late)
            )
            grad_part = widen(_pick(grad_chunks, q_late)) * _softmax_share(part_lse, _pick(lse, q_late))
            grad_lse = xp.sum(grad_part * (widen(part) - _pick(output, q_late)), axis=-1)
            grad_queries, *grad_visiting = pull_back((xp.astype(grad_part, part.dtype), grad_lse))
            return _add(grad_q, q_late, grad_queries), grad_visiting

        grad_q, grad_k, grad_v = ([xp.zeros_like(widen(chunk)) for chunk in chunks] for chunks in (q, k, v))
        grad_q, (grad_k, grad_v) = self._go_round(visit, [k, v, *key_ids], grad_q, [grad_k, grad_v])
        gradients = [[xp.astype(chunk, grad_output.dtype) for chunk in chunks] for chunks in (grad_q, grad_k, grad_v)]
        grad_sinks = [_sink_gradient(x, output, lse, grad_chunks) for x in sinks]
        return [*self._from_zigzag(gradients), *grad_sinks]

    def _go_round(self, visit: Callable[..., Any], visiting: list[_Chunks], state: Any, sums: list[_Chunks]) -> Any:
        """Visit every pair of chunks that can attend, and return the last state and the sums.

        Args:
            visit: Given the device that the keys come from, the two chunks, `visiting` and the state, it returns the
                next state and a term for each of the sums.
            visiting: The arrays that go round.
            state: What stays on this device.
            sums: They follow the keys, and end on the device where those began.
        """
        size = self.group.size

        def step(index: Any, carry: Any, is_first: bool = False, is_last: bool = False) -> Any:
            visiting, state, sums = carry
            wait = None if is_last else self._send_to_next(visiting)  # They travel while this step computes.
            source = (self.group.rank - index) % size
            for q_late, kv_late in self._visible_pairs(source, is_first):
                state, terms = visit(source, q_late, kv_late, visiting, state)
                sums = [_add(chunks, kv_late, term) for chunks, term in zip(sums, terms, strict=True)]
            if wait is not None:
                visiting = wait()
            if sums:
                wait_for_sums = self._send_to_next(sums)
                sums = wait_for_sums()
            return visiting, state, sums

        carry = self.group.loop(1, size - 1, step, step(0, (visiting, state, sums), is_first=True))
        _, state, sums = step(size - 1, carry, is_last=True)
        return state, sums

    def _visible_pairs(self, source: Any, is_own: bool) -> list[tuple[_IsLate, _IsLate]]:
        """The chunks of our queries and of the source's keys in which any query sees any key."""
        if self.chunk_count == 1:
            return [(_EARLY, _EARLY)]
        if is_own:
            return [(_EARLY, _EARLY), (_LATE, _EARLY), (_LATE, _LATE)]
        # A lower rank's early chunk comes before ours, and so does a higher rank's late chunk.
        is_higher = source > self.group.rank
        return [(_LATE, _EARLY), (is_higher, is_higher)]

    def _attention(
        self,
        source: Any,
        q_late: _IsLate,
        kv_late: _IsLate,
        query_ids: list[_Chunks],
        key_ids: list[_Chunks],
        seed: Any,
    ) -> Callable[..., Any]:
        """The function of q, k and v that gives the output and the log-sum-exp for one pair of chunks."""
        q_chunk = self._chunk_index(self.group.rank, q_late)
        kv_chunk = self._chunk_index(source, kv_late)
        arguments = self.arguments | {
            "q_offset": (q_chunk - kv_chunk) * self.chunk_length,
            "seed": reseed(seed, (q_chunk * 2 * self.group.size + kv_chunk) * 1021),
        }
        for name, chunks in zip(self.query_ids, query_ids, strict=True):
            arguments[name] = _pick(chunks, q_late)
        for name, chunks in zip(self.key_ids, key_ids, strict=True):
            arguments[name] = _pick(chunks, kv_late)
        return lambda q, k, v: tuple(self.on_shard(q, k, v, **arguments))

    def _chunk_index(self, rank: Any, late: _IsLate) -> Any:
        """r or 2n - 1 - r, as arithmetic, since both arguments may be traced."""
        return rank + late * (2 * self.group.size - 1 - 2 * rank)

    def _send_to_next(self, arrays: list[_Chunks]) -> Callable[[], list[_Chunks]]:
        """Start sending round the ring. The result waits for what the device before has sent."""
        flat = [chunk for chunks in arrays for chunk in chunks]
        wait = self.group.permute(flat, lambda rank: (rank + 1) % self.group.size)
        return lambda: self._unflatten(wait())

    def _unflatten(self, flat: Any) -> list[_Chunks]:
        return [list(flat[start : start + self.chunk_count]) for start in range(0, len(flat), self.chunk_count)]

    def _to_zigzag(self, arrays: list[Any]) -> list[_Chunks]:
        """Device r begins with the chunks 2r and 2r + 1. Each device gets one even and one odd chunk."""
        if self.chunk_count == 1:
            return [[x] for x in arrays]
        by_parity = []
        for parity in (0, 1):
            tokens = slice(parity * self.chunk_length, (parity + 1) * self.chunk_length)
            chunks = [x[:, tokens] for x in arrays]
            wait = self.group.permute(chunks, self._zigzag_owners(parity).__getitem__)
            by_parity.append(wait())
        return [self._swap_if_odd_rank([even, odd]) for even, odd in zip(*by_parity, strict=True)]

    def _from_zigzag(self, arrays: list[_Chunks]) -> list[Array]:
        """The inverse of `_to_zigzag`."""
        if self.chunk_count == 1:
            return [chunks[0] for chunks in arrays]
        even_first = [self._swap_if_odd_rank(chunks) for chunks in arrays]
        by_parity = []
        for parity in (0, 1):
            wait = self.group.permute([chunks[parity] for chunks in even_first], self._zigzag_owners(parity).index)
            by_parity.append(wait())
        return [namespace(even).concat([even, odd], axis=1) for even, odd in zip(*by_parity, strict=True)]

    def _zigzag_owners(self, parity: int) -> list[int]:
        """For each device, the one that takes its even or its odd chunk."""
        all_chunks = 2 * self.group.size
        return [min(chunk, all_chunks - 1 - chunk) for chunk in range(parity, all_chunks, 2)]

    def _swap_if_odd_rank(self, chunks: _Chunks) -> _Chunks:
        """Between (even, odd) and (early, late), either way: an odd device's early chunk is the odd one."""
        is_odd = self.group.rank % 2 == 1
        return [_pick(chunks, is_odd), _pick(chunks[::-1], is_odd)]


def _pick(chunks: _Chunks, late: _IsLate) -> Any:
    if isinstance(late, bool):
        return chunks[1] if late else chunks[0]
    return namespace(chunks[0]).where(late, chunks[1], chunks[0])


def _put(chunks: _Chunks, late: _IsLate, value: Array) -> _Chunks:
    """The chunks, with `value` in the place of one."""
    if len(chunks) == 1:
        return [value]
    early_chunk, late_chunk = chunks
    return [_pick([value, early_chunk], late), _pick([late_chunk, value], late)]


def _add(chunks: _Chunks, late: _IsLate, term: Array) -> _Chunks:
    return _put(chunks, late, _pick(chunks, late) + term)


def _sink_gradient(sinks: Array, output: _Chunks, lse: _Chunks, grad_output: _Chunks) -> Array:
    """What this device's queries add to the gradient of the sinks."""
    xp = namespace(sinks)
    total = xp.zeros_like(sinks)
    for chunk, chunk_lse, grad_chunk in zip(output, lse, grad_output, strict=True):
        terms = widen(grad_chunk) * chunk * _softmax_share(sinks, chunk_lse)
        total = total - xp.astype(xp.sum(terms, axis=(0, 1, 3)), sinks.dtype)
    return total


def _softmax_share(part_lse: Array, lse: Array) -> Array:
    """The share of a query's attention that goes to a part of the keys. 0 where it sees none at all."""
    xp = namespace(lse)
    return xp.exp(part_lse - xp.where(lse == -math.inf, 0.0, lse))[..., None]
