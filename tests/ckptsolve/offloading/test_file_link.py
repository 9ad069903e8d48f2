import contextlib
import errno
import gc
import os
import random
import stat
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

from ckptsolve.offloading import file_link
from ckptsolve.offloading.file_link import FileLink, held_in_memory
from ckptsolve.offloading.opening import open_link
from support.ranks import Pool

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")
pytestmark = pytest.mark.filterwarnings("ignore:the scratch folder")


class SlowLink(FileLink):
    """Each copy starts, and then hangs until the test lets it go on."""

    def __init__(self, folder):
        super().__init__(folder)
        self.started, self.permits = threading.Semaphore(0), threading.Semaphore(0)

    def _move(self, view, offset, outward):
        self.started.release()
        assert self.permits.acquire(timeout=30)
        super()._move(view, offset, outward)


def filled(value, size=5000):
    return torch.full((size,), value, dtype=torch.uint8).untyped_storage()


def values(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def round_trip(link, storage):
    handle = link.send(storage)
    handle.release()
    handle.prefetch()
    return handle.wait()


def test_views_keep_their_strides_and_values(tmp_path):
    view = torch.randn(6, 10, 4, dtype=torch.float64)[1:, ::3].transpose(0, 2)
    storage = round_trip(FileLink(tmp_path), view.untyped_storage())
    back = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
    assert storage.data_ptr() != view.untyped_storage().data_ptr()
    assert torch.equal(back, view)


def test_any_order_of_calls_returns_what_was_sent(tmp_path):
    rng, link, live = random.Random(0), FileLink(tmp_path), []
    for _ in range(1500):
        if len(live) < 8:
            data = torch.randint(256, (rng.choice([0, 1, 4096, 9000, 70_001]),), dtype=torch.uint8)
            live.append((link.send(data.clone().untyped_storage()), data))
        handle, data = live[index := rng.randrange(len(live))]
        call = rng.choice(["release", "release", "prefetch", "wait", "discard", "drop"])
        if call == "wait":
            assert torch.equal(values(handle.wait()), data)
        elif call != "drop":
            getattr(handle, call)()
        if call in ("discard", "drop"):
            del live[index]
    assert link.reserved_bytes < 12 * 70_001


def test_later_steps_reuse_the_file(tmp_path):
    link, sizes = FileLink(tmp_path), []
    for pieces in ([4, 4, 4], [12], [1, 2, 9], [6, 6]):
        handles = [link.send(filled(1, pages * 4096)) for pages in pieces]
        for handle in handles:
            handle.release()
        for handle in reversed(handles):
            handle.wait()
        sizes.append(os.fstat(link._file.fileno()).st_size)
    assert sizes == [12 * 4096] * 4


def test_a_slow_copy_blocks_only_release_and_wait(tmp_path):
    link, storage = SlowLink(tmp_path), filled(7)
    alive = weakref.ref(storage)
    handle = link.send(storage)
    del storage
    for start, finish in ((lambda: None, handle.release), (handle.prefetch, handle.wait)):
        start()
        assert link.started.acquire(timeout=30)
        waiter = threading.Thread(target=finish)
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
        assert (alive() is not None) == (finish == handle.release)
        link.permits.release()
        waiter.join()
        assert alive() is None
    assert values(handle.wait()).eq(7).all()


@pytest.mark.parametrize("outward", [True, False])
def test_a_dropped_ticket_leaves_its_memory_to_the_copy_in_flight(tmp_path, outward):
    link = SlowLink(tmp_path)
    handle = link.send(filled(1))
    if not outward:
        assert link.started.acquire(timeout=30)
        link.permits.release()
        handle.release()
        handle.prefetch()
    assert link.started.acquire(timeout=30)
    alive = weakref.ref(handle._storage)
    del handle
    gc.collect()
    assert alive() is not None
    successor = link.send(filled(2))
    link.permits.release(3)
    successor.release()
    assert alive() is None
    assert values(successor.wait()).eq(2).all()
    assert link.reserved_bytes == 8192


def test_a_discarded_copy_that_has_not_begun_frees_its_memory_at_once(tmp_path):
    link = SlowLink(tmp_path)
    first, second = link.send(filled(1)), link.send(filled(2))
    alive = weakref.ref(second._storage)
    second.discard()
    assert alive() is None
    with pytest.raises(RuntimeError, match="discarded"):
        second.wait()
    link.permits.release()
    first.release()


class SmallDisk:
    """Takes a few bytes at each call, and has room for only so many."""

    def __init__(self, file, room):
        self.file, self.room, self.seek = file, room, file.seek

    def write(self, view):
        if self.file.tell() >= self.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self.file.write(view[:1000])

    def readinto(self, view):
        return self.file.readinto(view[:1000])


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    link = FileLink(tmp_path)
    link._file = SmallDisk(link._file, room=10_000)
    handle = link.send(filled(3, 50_000))
    with pytest.raises(OSError, match=r"is full.*scratch_dir") as caught:
        handle.release()
    assert caught.value.errno == errno.ENOSPC
    assert str(tmp_path) in str(caught.value)
    assert values(handle.wait()).eq(3).all()
    handle.discard()
    assert values(round_trip(link, filled(4))).eq(4).all()


@linux
def test_the_file_is_private_and_has_no_name(tmp_path):
    link = FileLink(tmp_path)
    round_trip(link, filled(1))
    status = os.fstat(link._file.fileno())
    assert not list(tmp_path.iterdir())
    assert (status.st_nlink, stat.S_IMODE(status.st_mode) & 0o077) == (0, 0)


def release_and_watch_resident_memory(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    size = 96 * 2**20
    handle = FileLink(tmp_path).send(filled(1, size))
    before = resident()
    handle.release()
    assert before - resident() > 0.9 * size


@linux
def test_resident_memory_falls(tmp_path):
    """In a new process: malloc may serve an old one from a heap that it never gives back."""
    with contextlib.closing(Pool(1)) as pool:
        pool.run(release_and_watch_resident_memory, {"tmp_path": tmp_path})


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_file_of_its_own(tmp_path):
    link, ones, twos = FileLink(tmp_path), filled(1), filled(2)
    handle = link.send(ones)
    handle.release()
    if not (child := os.fork()):
        code = 1
        try:
            with pytest.raises(RuntimeError, match="parent"):
                handle.wait()
            handle.discard()
            code = int(round_trip(link, twos).tolist() != twos.tolist())
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert values(handle.wait()).eq(1).all()


def test_a_folder_in_memory_is_noticed(tmp_path, monkeypatch):
    root = tmp_path.resolve()
    (root / "in ram" / "disk").mkdir(parents=True)
    (root / "mounts").write_text(
        f"a / ext4 rw 0 0\nb {root}/in\\040ram tmpfs rw 0 0\nc {root}/in\\040ram/disk xfs rw 0 0\n"
    )
    monkeypatch.setattr(file_link, "_MOUNTS", root / "mounts")
    assert not held_in_memory(root / "in ram" / "disk")
    assert not held_in_memory(root / "in ram too")
    with pytest.warns(RuntimeWarning, match="held in memory"):
        FileLink(root / "in ram")
    monkeypatch.setattr(file_link.tempfile, "gettempdir", lambda: str(root / "in ram"))
    if os.access("/var/tmp", os.W_OK):
        assert file_link.default_folder() == Path("/var/tmp")


def test_a_process_has_one_link_for_each_folder_and_measures_it_once(tmp_path):
    link = open_link("cpu", tmp_path)
    assert link is open_link(torch.device("cpu"), str(tmp_path))
    assert link.bandwidth == link.bandwidth > 0


def test_bad_places_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"scratch folder.*missing"):
        open_link("cpu", tmp_path / "missing")
    with pytest.raises(ValueError, match="meta"):
        open_link("meta")
    with pytest.raises(ValueError, match="meta"):
        FileLink(tmp_path).send(torch.empty(3, device="meta").untyped_storage())
