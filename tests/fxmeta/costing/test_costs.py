"""Bytes against real allocations, and FLOPs against closed forms."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmeta
from fxmeta.costing import estimator
from fxmeta.hardware.machine import machine_name
from fxmeta.hardware.peak import Rise
from support.models import BUILDERS, only_loss
from support.stashing import STASHING, stashing


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def real(*shape):
    return torch.randn(shape, requires_grad=True)


IMAGE, ROWS, HEADS = real(4, 8, 16, 16), real(32, 48), real(2, 4, 32, 16)
FAMILIES = {
    "linear": (nn.Linear(48, 64), ROWS),
    "batched product": (Apply(torch.matmul), HEADS, real(2, 4, 16, 24)),
    "convolution": (nn.Conv2d(8, 12, 3), IMAGE),
    "transposed convolution": (nn.ConvTranspose2d(8, 4, 2, 2), IMAGE),
    "max pool": (nn.MaxPool2d(2), IMAGE),
    "average pool": (nn.AvgPool2d(2), IMAGE),
    "adaptive max pool": (nn.AdaptiveMaxPool2d(5), IMAGE),
    "adaptive average pool": (nn.AdaptiveAvgPool2d(5), IMAGE),
    "batch norm": (nn.BatchNorm2d(8, track_running_stats=False), IMAGE),
    "layer norm": (nn.LayerNorm(48), ROWS),
    "group norm": (nn.GroupNorm(2, 8), IMAGE),
    "rms norm": (nn.RMSNorm(48), ROWS),
    "attention": (Apply(lambda x: F.scaled_dot_product_attention(x, x, x)), HEADS),
    "attention with dropout": (
        Apply(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5)), HEADS,
    ),
    "embedding": (nn.Embedding(100, 16), torch.randint(100, (4, 9))),
    "activation": (nn.GELU(), ROWS),
    "dropout": (nn.Dropout(), ROWS),
    "cross entropy": (nn.CrossEntropyLoss(), ROWS, torch.randint(48, (32,))),
    "view": (Apply(lambda x: x.view(-1, 4).t()), ROWS),
    "view that copies": (Apply(lambda x: x.t().reshape(-1)), ROWS),
}  # fmt: skip


@pytest.mark.parametrize("measure", [False, True], ids=["described", "measured"])
@pytest.mark.parametrize("name", FAMILIES)
def test_bytes_equal_real_allocations(name, measure):
    module, *args = FAMILIES[name]
    graph = fxmeta.annotate(fxmeta.capture(module, args), measure=measure)
    costs = [node.meta["cost"] for node in graph.graph.nodes]
    module(*args)
    with Rise() as forward:
        output = module(*args)
    assert sum(cost.output_bytes + cost.saved_bytes for cost in costs) == forward.net_bytes
    if measure:
        assert max(cost.forward_peak for cost in costs) == pytest.approx(
            forward.peak_bytes, rel=0.02
        )
    wanted = [t for t in (*args, *module.parameters()) if t.requires_grad]
    gradients = torch.autograd.grad(output, wanted, torch.ones_like(output))
    if not name.startswith("view"):
        assert sum(cost.gradient_bytes for cost in costs) == sum(g.nbytes for g in gradients)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("linear", 2 * 32 * 48 * 64, 2),
        ("batched product", 2 * 8 * 32 * 16 * 24, 2),
        ("convolution", 2 * 4 * 12 * 14 * 14 * 8 * 9, 2),
        ("attention", 4 * 8 * 32 * 32 * 16, 2.5),
    ],
)
def test_flops_equal_closed_forms(name, forward, backward):
    module, *args = FAMILIES[name]
    profile = fxmeta.profile(module, args)
    assert (profile.forward_flops, profile.flops) == (forward, forward * (1 + backward))


@pytest.mark.parametrize("measure", [False, True], ids=["described", "measured"])
@pytest.mark.parametrize("name", STASHING)
@pytest.mark.filterwarnings("error:.*outlive")
def test_tensors_kept_on_ctx_count(name, measure):
    others = fxmeta.measure_peak(lambda: None)
    example = stashing(name)
    predicted = fxmeta.profile(*example, measure=measure, optimizer=None).peak_bytes

    def step():
        example.loss(example.model).backward()
        example.model.zero_grad()

    assert predicted == pytest.approx(fxmeta.measure_peak(step) - others, rel=0.01)


def test_a_result_kept_on_its_own_ctx_gives_a_warning():
    class Cyclic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.exp()
            return ctx.y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.y

    with pytest.warns(UserWarning, match="Cyclic keeps tensors that outlive"):
        fxmeta.profile(Apply(lambda x: Cyclic.apply(x)), (ROWS,))


def test_resnet50_has_its_known_work():
    with torch.device("meta"):
        example = BUILDERS["resnet50"](rows=2, side=224)
    assert fxmeta.profile(*example).forward_flops / 2 / 2 == pytest.approx(4.1e9, rel=0.005)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt2", {"length": 64, "dropout": 0.1, "use_cache": False}),
        ("llama", {"width": 128, "use_cache": False}),
        ("resnet", {"rows": 16, "side": 64}),
        ("unet", {"side": 32}),
    ],
)
def test_the_peak_is_within_three_percent(name, sizes, accumulate):
    others = fxmeta.measure_peak(lambda: None)
    example = BUILDERS[name](**sizes)
    predicted = fxmeta.profile(
        *example, measure=True, accumulate=accumulate, output=only_loss
    ).peak_bytes
    optimizer = torch.optim.AdamW(example.model.parameters())

    def step():
        for _ in range(1 + accumulate):
            example.loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert predicted == pytest.approx(fxmeta.measure_peak(step) - others, rel=0.03)


def test_a_described_gpu_has_flash_attention():
    def peak(length, device):
        x = torch.empty(1, 8, length, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
        attend = Apply(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.1, True))
        described = fxmeta.describe_device(device)
        return fxmeta.profile(attend, (x,), device=described).peak_bytes - described.workspace_bytes

    assert peak(8192, "h100") < 2.1 * peak(4096, "h100")
    assert peak(8192, "cpu") > 3.5 * peak(4096, "cpu")


def test_an_override_replaces_an_ops_cost(monkeypatch):
    monkeypatch.setattr(estimator, "_overrides", {})
    override = lambda call, cost: dataclasses.replace(cost, forward_seconds=call.inputs[0].numel)
    fxmeta.register_cost(torch.ops.aten.gelu)(override)
    assert fxmeta.profile(nn.GELU(), (ROWS,)).seconds == pytest.approx(32 * 48, abs=0.01)


def test_measurements_come_back_from_disk(monkeypatch):
    first = fxmeta.profile(nn.Linear(48, 7), (ROWS,), measure=True, optimizer=None)
    estimator._measured.cache_clear()
    monkeypatch.setattr(estimator, "measure_cost", None)
    assert (
        fxmeta.profile(nn.Linear(48, 7), (ROWS,), measure=True, optimizer=None).seconds
        == first.seconds
    )


def test_nodes_know_their_module_and_line():
    graph = fxmeta.capture(*BUILDERS["gpt2"]())
    node = next(n for n in graph.graph.nodes if n.meta.get("module") == "transformer.h.1.attn")
    assert ".py:" in node.meta["source"] and "transformers" in node.meta["source"]


def test_the_table_adds_up_by_module():
    example = BUILDERS["llama"](layers=6)
    profile = fxmeta.profile(*example)
    whole, parts = profile.modules[""], [profile.modules[name] for name in ("model", "lm_head")]
    assert whole.flops == profile.flops == sum(part.flops for part in parts)
    assert whole.weight_bytes == sum(
        t.nbytes for t in (*example.model.parameters(), *example.model.buffers())
    )
    assert "0-5, each" in str(profile) and len(str(profile).splitlines()) < 45


def test_an_op_that_cannot_be_measured_is_named():
    model = Apply(lambda x: torch.linalg.cholesky(x).sum())
    with pytest.warns(UserWarning, match="linalg_cholesky can't be measured"):
        assert fxmeta.profile(model, (real(64, 64),), measure=True).peak_bytes > 2 * 4 * 64 * 64


def test_measurements_are_kept_apart_by_the_switches_that_choose_kernels():
    model = Apply(lambda x: F.scaled_dot_product_attention(x, x, x))
    args = (real(2, 4, 256, 8),)
    fused = fxmeta.profile(model, args, measure=True).peak_bytes
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert fxmeta.profile(model, args, measure=True).peak_bytes > fused + 4 * 8 * 256**2


def test_a_gpus_name_follows_the_fp32_precision_switch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    before, matmul = machine_name(torch.device("cuda")), torch.backends.cuda.matmul
    usual, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert machine_name(torch.device("cuda")) != before
    finally:
        matmul.fp32_precision = usual


def test_a_cost_that_is_first_found_under_inference_mode_has_its_backward():
    graph = fxmeta.capture(nn.Linear(13, 11), (torch.randn(17, 13),))
    with torch.inference_mode():
        fxmeta.annotate(graph, "h100")
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert node.meta["cost"].backward_flops == 2 * 17 * 13 * 11
