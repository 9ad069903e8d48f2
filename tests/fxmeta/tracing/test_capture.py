"""The captured graph against the model itself."""

import contextlib
import copy
import ctypes
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmeta
from fxmeta.graph.nodes import arguments
from fxmeta.graph.signature import SignatureError
from fxmeta.graph.trees import flatten
from support.models import BUILDERS, Example
from support.parity import assert_close, assert_same_gradients, assert_same_state, sliced

aten = torch.ops.aten


def total(output):
    if hasattr(output, "loss"):
        return output.loss
    leaves = flatten(output)[0]
    return sum(t.float().sin().sum() for t in leaves if isinstance(t, torch.Tensor))


def assert_faithful(example, *others, tolerance=None, **options):
    """Same results, gradients and buffers, on the example and on other inputs."""
    plain = copy.deepcopy(example.model)
    graph = fxmeta.capture(*example, **options)
    for call in (example, *others):
        losses = []
        for side in (graph, plain):
            torch.manual_seed(1)
            losses.append(total(side(*call.args, **call.kwargs)))
            losses[-1].backward()
        assert_close(*losses, tolerance=tolerance)
        assert_same_gradients(example.model, plain, tolerance)
        assert_same_state(example.model, plain)
    return graph


class Net(nn.Module):
    """Two layers, and a forward that the test supplies."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(4, 4), nn.Linear(4, 4), forward
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.run(self, x)


def net(forward, rows=3):
    torch.manual_seed(0)
    return Example(Net(forward), (torch.randn(rows, 4),))


@pytest.mark.parametrize("name", sorted(BUILDERS.keys() - {"resnet50"}))
def test_stock_models(name):
    example = BUILDERS[name](**{"dropout": 0.1} if name in ("gpt2", "bert", "t5", "vit") else {})
    assert_faithful(example, sliced(example, slice(3), 11))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(8, 6),
        lambda: nn.RNN(8, 6),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)),
    ],
    ids=["transformer", "lstm", "gru", "rnn", "weight norm", "spectral norm"],
)
def test_layers_of_torch_nn(build):
    assert_faithful(Example(build(), (torch.randn(3, 5, 8),)))


def test_a_whole_transformer_with_masks():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(4),
        "tgt_is_causal": True,
        "src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2], [3]]),
    }
    assert_faithful(Example(model, (torch.randn(3, 5, 8), torch.randn(3, 4, 8)), masks))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN, functools.partial(nn.LSTM, proj_size=3)])
def test_a_recurrent_layer_takes_any_length(layer, batch_first):
    model = layer(8, 6, 2, batch_first=batch_first, bidirectional=True).double()
    long, short = (Example(model, (torch.randn(*n, 8).double(),)) for n in ((7, 5), (4, 3)))
    specs = assert_faithful(long, short).graph.output_node().all_input_nodes
    expected = flatten(model(*long.args))[0]
    assert [node.meta["spec"].shape for node in specs] == [t.shape for t in expected]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class RawCopy(torch.autograd.Function):
    """Like a Triton or C kernel, it goes to memory by address."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_kernel_that_takes_addresses_never_gets_fake_tensors():
    example = net(lambda m, x: m.b(RawCopy.apply(x @ RawCopy.apply(m.a.weight) + m.a.bias)))
    graph = fxmeta.annotate(assert_faithful(example))
    copies = [node for node in graph.graph.nodes if node.meta.get("opaque")]
    assert [node.meta["cost"].output_bytes for node in copies] == [4 * 16, 4 * 12]


@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[:]])
def test_overwritten_values_get_a_gradient_of_zeros(view):
    example = net(lambda m, x: view(m.a(x)).copy_(view(m.b(x))))
    assert_faithful(example)
    assert not example.model.a.weight.grad.any()


def test_contiguous_is_kept_where_the_example_had_no_need_of_it():
    example = net(lambda m, x: m.a(RawCopy.apply(x.contiguous())))
    assert_faithful(example, Example(example.model, (torch.randn(4, 3).t(),)))


def test_contiguous_under_no_grad_keeps_a_contiguous_tensors_history():
    def forward(m, x):
        hidden = m.a(x)
        with torch.no_grad():
            same, copied = hidden.contiguous(), hidden.t().contiguous()
        same.mul_(2)
        return hidden.sin() + same + copied.t()

    assert_faithful(net(forward))


def with_no_grad(m, x):
    with torch.no_grad():
        target = m.a(x).tanh()
    return m.a(x) * target + m.b(x.detach()).detach() * m.b(x)


def writes_through_views(m, x):
    y = m.a(x)
    first = y[:, :2]
    y[1:, 1].mul_(3)
    y.view(-1)[2] = 0
    y.t()[3] += m.b(x)[:, 0]
    return first * 2, y.relu_()


def writes_without_grad(m, x):
    y = m.a(x)
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return m.b(y)


def counts_calls(m, x):
    m.count += 1
    return m.a(x) * m.count.clone()


def without_autocast_inside(m, x):
    y = m.a(x)
    with torch.autocast("cpu", enabled=False):
        return y, m.b(y.float())


FORWARDS = {
    "custom function": lambda m, x: m.b(Reverse.apply(m.a(x), 2.0)),
    "no_grad and detach": with_no_grad,
    "writes through views": writes_through_views,
    "writes without grad": writes_without_grad,
    "a buffer that counts": counts_calls,
    "reused and unused": lambda m, x: m.a(m.a(x)),
    "reentrant checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
    "checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
    "sizes as numbers": lambda m, x: m.a(x).sum(0) / len(x) ** 0.5 + torch.tensor([1.0, 2, 3, 4]),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_tracers_get_wrong(name):
    example = net(FORWARDS[name])
    assert_faithful(example, example)


def test_an_alias_of_a_custom_function_is_kept_or_refused():
    reverse = Reverse.apply
    example = net(lambda m, x: m.b(reverse(m.a(x), 2.0)))
    if torch.__version__ < "2.14":
        assert_faithful(example)
    else:
        with pytest.raises(fxmeta.CaptureError, match="alias"):
            fxmeta.capture(*example)


def test_tied_and_frozen_parameters():
    example = net(lambda m, x: m.b(m.a(x).tanh()))
    example.model.b.weight = example.model.a.weight
    example.model.a.bias.requires_grad_(False)
    assert_faithful(example)


def test_autocast_becomes_casts():
    example = net(without_autocast_inside)
    with torch.autocast("cpu", torch.bfloat16):
        graph, want = fxmeta.capture(*example), example.model(*example.args)
    got = graph(*example.args)
    assert [t.dtype for t in got] == [torch.bfloat16, torch.float32]
    assert all(map(torch.equal, got, want))


def test_precision_computes_narrow_and_stores_wide():
    example = net(lambda m, x: m.b(m.a(x).tanh()))
    narrow = copy.deepcopy(example.model).bfloat16()
    got, want = (
        fxmeta.capture(*example, precision="bf16")(*example.args),
        narrow(example.args[0].bfloat16()),
    )
    (got.sum() + want.sum()).backward()
    assert torch.equal(got, want)
    assert torch.equal(example.model.a.weight.grad, narrow.a.weight.grad.float())


def test_one_tensor_for_two_inputs_stays_two_inputs():
    example = BUILDERS["llama"](padded=False)
    labels = example.kwargs["labels"].flip(1)
    assert_faithful(example, Example(example.model, (), example.kwargs | {"labels": labels}))


def test_the_order_in_which_tables_are_built_does_not_show():
    def listing(kinds):
        def forward(m, x):
            tables = {}
            for kind in kinds:
                places = torch.arange(len(x))[:, None] * torch.tensor(len(kind) / 7)
                tables[kind] = places.cos() if kind == "full" else (places + 1).sin()
            return m.b(m.a(x) * tables["sliding"]) * tables["full"]

        graph = assert_faithful(net(forward))
        return str(graph), [(name, t.tolist()) for name, t in graph.named_buffers()]

    assert listing(["full", "sliding"]) == listing(["sliding", "full"])


def test_distributions():
    def forward(m, x):
        normal = torch.distributions.Normal(m.a(x), m.b(x).exp())
        return normal.rsample(), normal.log_prob(x)

    # Any earlier use of torch.compile has turned this default off.
    torch.distributions.Distribution.set_default_validate_args(True)
    assert_faithful(net(forward))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


class Selecting(nn.Linear):
    def forward(self, x):
        return super().forward(x[x[:, 0] > 0])


def test_a_leaf_whose_results_shape_depends_on_values_is_caught_where_that_matters():
    example = net(lambda m, x: (rows := m.a(x)).sum() / rows.shape[0], rows=8)
    example.model.a = Selecting(4, 4)
    graph = fxmeta.capture(*example, leaves=["a"])
    with pytest.raises(
        RuntimeError, match=r"Selecting returned the shape .* planned with \[8, 4\]"
    ):
        graph(*example.args)
    example.model.run = lambda m, x: m.a(x)
    assert_faithful(example, leaves=["a"])


def test_a_node_that_a_pass_adds_gets_symbolic_sizes():
    graph = fxmeta.capture(*net(lambda m, x: m.a(x), rows=4))
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        new = graph.graph.call_function(aten.repeat.default, (output.args[0][0], [2, 3]))
    fxmeta.annotate(graph)
    assert str(new.meta["spec"]) == "float32[2*n0, 12]"


def test_len_leaves_the_batch_symbolic():
    example = net(lambda m, x: m.a(x).view(len(x), 2, -1) / len(x) + len([x]), rows=5)
    assert_faithful(example, sliced(example, slice(3)))
    assert "len" not in globals()


def test_attention_keeps_its_flags():
    graph = fxmeta.capture(*(example := BUILDERS["llama"](padded=False)))
    calls = graph.graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    )
    assert [(c["attn_mask"], c["is_causal"], c["enable_gqa"]) for c in map(arguments, calls)] == [
        (None, True, True)
    ] * 2
    longer = BUILDERS["llama"](length=24).kwargs["input_ids"]
    torch.testing.assert_close(
        graph(input_ids=longer, labels=longer).loss, example.model(longer, labels=longer).loss
    )


def test_a_window_that_the_example_does_not_reach_is_not_forgotten():
    def forward(m, x):
        heads, places = m.a(x)[None, None], torch.arange(len(x))
        behind = places[:, None] - places
        return F.scaled_dot_product_attention(heads, heads, heads, (behind >= 0) & (behind < 12))

    short, long = net(forward, rows=10), (torch.randn(20, 4),)
    with pytest.raises(SignatureError, match="relied on n0 <= 10"):
        assert_faithful(short)(*long)
    assert_faithful(net(forward, rows=20), short)


def test_hugging_face_checkpointing_is_planned_afresh():
    example = BUILDERS["gpt2"]()
    peak = fxmeta.profile(*example).peak_bytes
    example.model.gradient_checkpointing_enable()
    assert_faithful(example)
    assert fxmeta.profile(*example).peak_bytes == peak


def test_a_branch_on_a_size_guards_the_graph():
    example = net(lambda m, x: m.a(x) if len(x) > 4 else m.b(x), rows=6)
    graph = fxmeta.capture(*example)
    with pytest.raises(SignatureError):
        graph(torch.randn(3, 4))


def test_capture_leaves_the_model_and_the_random_state_alone():
    example = BUILDERS["resnet"]()
    before, state = copy.deepcopy(example.model), torch.get_rng_state()
    fxmeta.profile(*example, measure=True)
    assert_same_state(example.model, before)
    assert_same_gradients(example.model, before)
    assert torch.equal(state, torch.get_rng_state())


def hooked(m, x):
    (y := m.a(x)).register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (hooked, "backward hook"),
        (lambda m, x: RawCopy.forward(None, m.a(x)), "takes a tensor's address"),
        (lambda m, x: F.embedding(x.argmax(1), m.a.weight, max_norm=0.1), "writes in place"),
    ],
)
def test_what_cannot_be_kept_is_refused(forward, message):
    example = net(forward)
    example.model.steps = 0
    with pytest.raises(fxmeta.CaptureError, match=message):
        fxmeta.capture(*example)
    assert example.model.steps == 0 and type(example.model.a.weight) is nn.Parameter


def test_a_modules_backward_hook_is_refused():
    example = net(lambda m, x: m.b(m.a(x)))
    example.model.b.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
    with pytest.raises(fxmeta.CaptureError, match=r"b \(Linear\) has a backward hook"):
        fxmeta.capture(*example)
    assert_faithful(example, leaves=["b"])


def tanh_gelu(x, scale=0.044715):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + scale * x * x)))


@pytest.mark.parametrize(
    ("formula", "kernel"),
    [
        (tanh_gelu, aten.gelu.default),
        (lambda x: x / 2 * (torch.erf(x / 2**0.5) + 1), aten.gelu.default),
        (lambda x: x / (1 + (-x).exp()), aten.silu.default),
        (lambda x: tanh_gelu(x, 0.0447), None),
        (lambda x: x * x.clamp(max=1e4).sigmoid(), None),
        (lambda x: (x * (gate := x.sigmoid()), gate), None),
    ],
)
def test_spelt_out_activations_are_fused_only_if_equal(formula, kernel):
    example = net(lambda m, x: formula(m.a(x) + x))
    graph = fxmeta.capture(*example)
    fused = fxmeta.fuse_activations(graph)
    calls = [node.target for node in fused.graph.nodes if node.op == "call_function"]
    assert calls == [aten.linear.default, aten.add.Tensor, kernel] if kernel else fused is graph
    torch.testing.assert_close(fused(*example.args), example.model(*example.args))


VIEWS = [
    lambda t: t, lambda t: t.t(), lambda t: t.view(16).view(4, 4), lambda t: t.detach(),
    lambda t: t[None][0], lambda t: t.permute(1, 0), lambda t: t.contiguous(),
]  # fmt: skip
MAKERS = [
    torch.zeros_like, lambda t: torch.ones(4, 4), lambda t: t.new_zeros(4, 4), lambda t: t * 2,
    torch.clone, lambda t: torch.tensor([[1.0, 2, 3, 4]] * 4),
    lambda t: F.linear(t.clone(), torch.eye(4)),
]  # fmt: skip
WRITES = [
    lambda t, v: t.add_(v), lambda t, v: t.copy_(v), lambda t, v: t.mul_(3),
    lambda t, v: t[1:3].copy_(v[:2]), lambda t, v: t[:, 2].sub_(v[0]), lambda t, v: t[0].zero_(),
    lambda t, v: t.index_add_(0, torch.tensor([2, 2]), v[:2]), lambda t, v: t.diagonal().add_(v[1]),
    lambda t, v: t.__setitem__(torch.tensor([3, 0]), v[:2]), lambda t, v: t.masked_fill_(v > 0, 1),
]  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_of_views_and_writes(seed):
    def forward(m, x):
        tensors = [m.a(x)]
        for kind, which, target, source, quietly in steps:
            tensor = tensors[target % len(tensors)]
            if kind < 2:
                table = (VIEWS, MAKERS)[kind]
                tensors.append(
                    table[which % len(table)](
                        tensor.contiguous() if kind == 0 and which % 7 == 2 else tensor
                    )
                )
            else:
                value = m.b(tensors[source % len(tensors)].clone())
                with torch.set_grad_enabled(not quietly):
                    WRITES[which % len(WRITES)](tensor, value)
        return m.b(m.a(x)), [tensor * (i + 1) for i, tensor in enumerate(tensors)]

    draw = random.Random(seed)
    while True:
        steps = [
            (draw.randrange(4), *(draw.randrange(420) for _ in range(3)), draw.random() < 0.15)
            for _ in range(12)
        ]
        with contextlib.suppress(RuntimeError):  # PyTorch itself refuses a few programs.
            Net(forward)(torch.randn(4, 4))
            break
    assert_faithful(net(forward, rows=4))
