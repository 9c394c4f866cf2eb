import numpy as np
import pytest

from meshwright.state_map import Piece, StateMap

RNG = np.random.default_rng(0)
FILES = {name: RNG.random((2, 3)) for name in ("0.gate", "0.up", "1.gate", "1.up", "conv", "qk")}
FILES["one"] = np.array(2.0)
MAP = StateMap(
    [
        *(
            Piece(f"{i}.{x}", "experts", (i,), (slice(at, at + 2),))
            for i in range(2)
            for x, at in (("gate", 0), ("up", 2))
        ),
        Piece("conv", "linear", transposed=True),
        Piece("qk", "q", part=(slice(None), slice(0, 2)), transposed=True),
        Piece("qk", "k", part=(slice(None), slice(2, 3)), transposed=True),
        Piece("one", "scalar"),
    ]
)
LIVE = {
    "experts": np.stack([np.concatenate([FILES[f"{i}.gate"], FILES[f"{i}.up"]]) for i in range(2)]),
    "linear": FILES["conv"].T,
    "q": FILES["qk"][:, :2].T,
    "k": FILES["qk"][:, 2:].T,
    "scalar": FILES["one"],
}


def test_both_directions():
    for live, wanted in LIVE.items():
        assert np.array_equal(MAP.to_live(live, FILES.get), wanted)
    for name, wanted in FILES.items():
        assert np.array_equal(MAP.to_checkpoint(name, lambda live, at: LIVE[live][(*at, ...)]), wanted)


def test_one_layer_of_a_stack_reads_only_its_own_tensors():
    own = {name: FILES[name] for name in ("1.gate", "1.up")}
    assert np.array_equal(MAP.to_live("experts", own.__getitem__, (1,)), LIVE["experts"][1])


@pytest.mark.parametrize("seed", range(20))
def test_a_box_is_read_without_reading_more(seed):
    rng = np.random.default_rng(seed)
    files = {f"{name}{i}": rng.random(shape) for i in range(3) for name, shape in {"a": (4, 5), "b": (5, 9)}.items()}
    state = StateMap(
        piece
        for i in range(3)
        for piece in (
            Piece(f"a{i}", "live", (i,), region=(slice(0, 4),)),
            Piece(f"b{i}", "live", (i,), region=(slice(4, 7),), part=(slice(None), slice(2, 5)), transposed=True),
        )
    )
    bounds = [sorted(rng.integers(0, size + 1, 2).tolist()) for size in (3, 7, 5)]
    index = tuple(slice(start, stop) for start, stop in bounds)
    sizes = []

    def read(name, box):
        sizes.append(files[name][box].size)
        return files[name][box]

    found = state.read_live("live", index, read)
    assert np.array_equal(found, state.to_live("live", files.__getitem__)[index])
    assert sum(sizes) == found.size
    shapes = {name: value.shape for name, value in files.items()}
    assert state.misfit("live", (3, 7, 5), shapes) is None
    assert state.misfit("live", (3, 7, 5), shapes | {"a1": (4, 6)}) == "a1"
    assert state.misfit("live", (4, 7, 5), shapes)
