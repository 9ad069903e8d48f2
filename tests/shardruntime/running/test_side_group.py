"""Ranks on GPUs start a step without the device. Here CPUs stand in for them."""

import pytest
import torch
import torch.distributed as dist

from shardruntime.running import Peers, agreement, open_mesh, peers, side_group
from support.parity import assert_same_step, pair, sliced
from support.ranks import on_ranks, parallel


def as_on_gpus(patch):
    for module in (peers, agreement):
        patch.setattr(module, "QUEUED_DEVICES", ("cpu",))


@on_ranks(4)
def test_messages_come_in_the_meshs_order_for_any_number_of_ranks():
    rank, three = dist.get_rank(), dist.new_group([0, 1, 2])
    with pytest.MonkeyPatch.context() as patch:
        as_on_gpus(patch)
        for shape in ((4,), (2, 2)):
            ranks = Peers(open_mesh("cpu", shape))
            ranks.transport = None
            assert ranks.gather_numbers([rank, -rank]) == [[r, -r] for r in range(4)]
            assert ranks.gather("x" * rank) == ["x" * r for r in range(4)]
    if rank < 3:
        side = side_group.side_group(three, torch.device("cpu"))
        assert side.all_gather_objects(rank) == [0, 1, 2]


@on_ranks(2)
def test_ranks_that_gloo_cannot_connect_use_their_devices():
    def refuse(*_):
        raise RuntimeError("Connection refused")

    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="GLOO_SOCKET_IFNAME"):
        patch.setattr(side_group, "SideGroup", refuse if dist.get_rank() else lambda *_: object())
        assert side_group.side_group(dist.new_group(), torch.device("cpu")) is None


@on_ranks(2)
def test_local_batches_are_compared_without_the_device():
    (example, plain), rank = pair("llama", layers=1, rows=5, padded=False), dist.get_rank()
    own = sliced(example, slice(3, 5) if rank else slice(3))
    with pytest.MonkeyPatch.context() as patch:
        as_on_gpus(patch)
        module = parallel(own, batch="local")
        assert_same_step(module, plain, example, own)
        patch.setattr(module._dispatcher.peers, "transport", None)
        module._dispatcher.plan_for(((), own.kwargs))


@pytest.mark.parametrize("through_data", [False, True])
@on_ranks(2)
def test_a_buffer_that_differs_is_named_in_that_very_call(through_data):
    example, plain = pair("llama", layers=1, padded=False)
    with pytest.MonkeyPatch.context() as patch:
        as_on_gpus(patch)
        module = parallel(example)
        for model in (example.model, plain):
            model.model.rotary_emb.inv_freq.data.mul_(2)
        for _ in range(2):
            assert_same_step(module, plain, example)
        table = example.model.model.rotary_emb.inv_freq
        (table.data if through_data else table).add_(dist.get_rank())
        with pytest.raises(ValueError, match=r"disagree on .*inv_freq"):
            example.loss(module)
