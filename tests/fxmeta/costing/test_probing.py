"""The short ways that probes take, against torch's own fake tensors."""

import pytest
from torch._subclasses.fake_tensor import FakeTensorMode

import fxmeta
from fxmeta.costing import probing
from fxmeta.graph import picked_output, tensor_specs
from support.models import BUILDERS, only_loss


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet", "unet"])
def test_costs_are_those_on_torchs_fake_tensors(name, monkeypatch):
    output = only_loss if name != "unet" else None
    nodes = fxmeta.capture(*BUILDERS[name](), output=output).graph.nodes
    ops = (n for n in nodes if n.op == "call_function" and tensor_specs(n) and not picked_output(n))
    calls, device = list(dict.fromkeys(map(fxmeta.OpCall.of, ops))), fxmeta.describe_device("h100")

    def costs():
        return [probing.estimate_cost(call, device)[0] for call in calls]

    first, again = costs(), costs()
    monkeypatch.setattr(probing, "_fake_mode", lambda _: FakeTensorMode(allow_non_fake_inputs=True))
    assert first == again == costs()
