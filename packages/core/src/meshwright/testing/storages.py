"""The storages' suite: what checkpoints rely on."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from meshwright.interfaces import Storage
from meshwright.runtime.seeds import generator


def check_storage(kind: type[Storage], location: str, options: Mapping[str, Any] | None = None) -> None:
    """Assert that a storage keeps the contract of `interfaces.Storage`.

    It works through two instances, as two processes would. That a file outlasts a crash of the machine is not tried.

    Args:
        kind: The storage's class.
        location: A path or URL. It works in a new folder under it, and deletes its files.
        options: The instances' options.
    """
    folder = f"{location.rstrip('/')}/check-{secrets.token_hex(4)}"
    one = kind(folder, options or {})
    other = kind(folder, options or {})
    assert other.sizes() == {}, "A folder that is not there must have no files"
    try:
        for check in (_check_reading, _check_listing, _check_atomic_writes, _check_threads, _check_lock):
            check(one, other)
    finally:
        for name in one.sizes():
            one.delete(name)


class _InterruptedError(Exception):
    pass


def _raises(error: type[Exception], call: Callable[[], Any]) -> bool:
    try:
        call()
    except error:
        return True
    return False


def _read_range(storage: Storage, name: str, start: int, size: int) -> bytes:
    with closing(storage.open(name, start, size)) as stream:
        return stream.read(size)


def _check_reading(one: Storage, other: Storage) -> None:
    name = "step-1/rank-0.bin"
    data = generator(0, "file").bytes(300_000)
    assert _raises(FileNotFoundError, lambda: other.read(name)), "read must raise FileNotFoundError for a missing file"
    assert _raises(FileNotFoundError, lambda: _read_range(other, name, 0, 1)), "open must raise FileNotFoundError too"
    memory = bytearray(data[10:])
    chunks: list[bytes | memoryview] = [data[:10], b"", memoryview(memory)]
    one.write(name, iter(chunks))
    memory[:] = bytes(len(memory))  # Training goes on.
    assert other.read(name) == data, "read must give the chunks as they were when they were written"
    for start, size in ((0, 8), (70_001, 150_000), (len(data) - 1, 1)):
        assert _read_range(other, name, start, size) == data[start : start + size], (
            f"open must begin at the offset {start}"
        )
    one.write(name, [b"short"])
    assert other.read(name) == b"short", "write must replace a file, and another instance must see that"
    for _ in range(2):
        assert not _raises(FileNotFoundError, lambda: one.delete(name)), "delete must accept a file that is not there"
    assert _raises(FileNotFoundError, lambda: other.read(name)), "A file that was deleted can still be read"


def _check_listing(one: Storage, other: Storage) -> None:
    files = {"lease": 1, "step-1/empty": 0, "step-1/in depth/é.json": 3, "step-10/manifest.json": 4}
    other.sizes()  # An instance that caches its listing would now keep this one.
    for name, size in files.items():
        one.write(name, [b"x"] * size)
    listed = other.sizes()
    assert listed == files, f"sizes must list the files as they are now, {files}, not {listed}"
    inside = {name: size for name, size in files.items() if name.startswith("step-1/")}
    listed = other.sizes("step-1")
    assert listed == inside, f"sizes('step-1') must be {inside}, not {listed}"
    assert other.sizes("step-2") == {}, "A folder that is not there must have no files"
    for name in files:
        one.delete(name)
    listed = other.sizes()
    assert listed == {}, f"sizes still lists {list(listed)}, which were deleted"


def _check_atomic_writes(one: Storage, other: Storage) -> None:
    name = "step-1/manifest.json"

    def assert_as_before(when: str) -> None:
        sizes = {name: size for name, size in other.sizes().items() if not name.endswith(".tmp")}
        assert sizes == {name: 3}, f"{when}, the folder must be as before but for names that end in .tmp, not {sizes}"
        assert other.read(name) == b"old", f"{when}, a file must be as before"

    def chunks() -> Iterator[bytes]:
        yield bytes(100_000)
        assert_as_before("During a write")
        raise _InterruptedError

    one.write(name, [b"old"])
    for target in (name, "step-2/manifest.json"):
        failed = _raises(_InterruptedError, lambda: one.write(target, chunks()))  # noqa: B023 - it is called at once
        assert failed, "write must pass on the error of its chunks"
        assert_as_before("After a write that failed")


def _check_threads(one: Storage, other: Storage) -> None:
    def write_and_read(number: int) -> bool:
        name = f"step-3/rank-{number}.bin"
        chunks = [bytes([number]) * 10_000] * 8
        one.write(name, chunks)
        return one.read(name) == b"".join(chunks)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_and_read, range(8))), "Files that threads wrote at once were mixed up"


def _check_lock(one: Storage, other: Storage) -> None:
    release = one.lock()
    if release is None:
        return
    try:
        assert _raises(BlockingIOError, other.lock), "lock must raise BlockingIOError while another has the lock"
    finally:
        release()
    try:
        release = other.lock()
    except BlockingIOError:
        release = None
    if release is None:
        raise AssertionError("A lock that was released must be free")
    release()
