import numpy as np

from meshwright.state_map import Piece, StateMap

RNG = np.random.default_rng(0)
FILES = {name: RNG.random((2, 3)) for name in ("0.gate", "0.up", "1.gate", "1.up", "conv", "qk")} | {
    "one": np.array(2.0)
}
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
