"""Conversions between layouts, on real ranks."""

import itertools
import random

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxmeta.hardware.peak import Rise
from shardruntime.running.meshes import open_mesh
from shardruntime.running.peers import Peers
from shardruntime.running.redistributing import Redistributor, finish, redistribute
from shardsolve import Split, describe_cluster
from shardsolve.checking import _piece, _share
from shardsolve.spmd.frames import Frame
from shardsolve.spmd.layouts import P, R, is_valid
from shardsolve.spmd.routes import find_redistribution
from support.ranks import on_ranks

CLUSTER = describe_cluster("cpu")


def redistributor(source, target, sizes, mesh):
    return Redistributor.of(
        find_redistribution(source, target, sizes, 4, Frame({}, mesh), CLUSTER), sizes
    )


@on_ranks(4)
def test_any_layout_to_any_other_alone_and_merged():
    peers, sizes = Peers(open_mesh("cpu", (2, 2))), (5, 24)
    frame, whole = Frame({}, (2, 2), peers.coordinate, peers.transport), torch.randn(sizes).double()
    placements = [R, P, Split(0), Split(1), Split(1, 3), Split(1, 1, 8), Split(1, 3, 2)]
    layouts = [x for x in itertools.product(placements, repeat=2) if is_valid(x, sizes)]
    pairs = random.Random(0).sample(list(itertools.product(layouts, repeat=2)), 150)
    for index, (source, target) in enumerate(pairs):
        count, piece = 1 + index % 2, _share(whole, sizes, source, frame)
        trips = [redistributor(source, target, sizes, (2, 2))] * count
        results = finish(
            redistribute([piece * (i + 1) for i in range(count)], trips, frame, view=False)
        )
        for scale, result in enumerate(results, 1):
            result = result.clone(memory_format=torch.contiguous_format)
            for axis in (axis for axis in (0, 1) if target[axis] is P):
                peers.transport.all_reduce(result, axis)()
            torch.testing.assert_close(
                result, scale * _piece(whole, sizes, target, frame), msg=f"{source} to {target}"
            )


def test_a_split_over_two_axes_allocates_only_its_result():
    x, frame = torch.randn(4, 128, 64, 64), Frame({}, (2, 2), (1, 0))
    sliced = redistributor((R, R), (Split(1), Split(1)), tuple(x.shape), (2, 2))
    with Rise() as rise:
        (piece,) = finish(redistribute([x], [sliced], frame, view=False))
    assert torch.equal(piece, x[:, 64:96])
    assert rise.peak_bytes == sliced.redistribution.peak_bytes == 2 * 2**20


@on_ranks(2)
def test_an_all_reduce_holds_no_memory_after_its_wait():
    transport, held = Peers(open_mesh("cpu", (2,))).transport, 0
    for _ in range(300):
        tensor = torch.ones(64, dtype=torch.complex64)
        storage = StorageWeakRef(tensor.untyped_storage())
        transport.all_reduce(tensor, 0)()
        total = tensor[-1].item()
        del tensor
        held += not storage.expired()
    assert (held, total) == (0, 2)
