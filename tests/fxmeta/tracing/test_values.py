"""Models that look at values, on one device, against plain PyTorch."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckptsolve
import fxmeta
from ckptsolve.staging import has_chunked_loss
from fxmeta.costing import value_facts
from fxmeta.graph import Read
from support import models
from support.looking import (
    BOUNDED,
    Experts,
    Tagger,
    assert_same_steps,
    llava,
    qwen2_vl,
    tagged,
    twins,
    wav2vec2,
)
from support.parity import count_plans
from support.state import roomy, tight

aten = torch.ops.aten


def facts(module):
    return value_facts(module.plan.stages.graph, module.plan.stages.device)


def graph_in_use(module):
    return module._dispatcher.variants[0].graph.graph


def fitted(example, **options):
    return ckptsolve.fit(*example, **{"budget": "1GiB", "measure": False} | options)


def mean_loss(net, h):
    return net.b(h).square().mean()


# Sizes that depend on values.


@pytest.mark.parametrize("name", BOUNDED)
def test_one_plan_serves_every_size_up_to_the_bound(name):
    model, plain = twins(Tagger(BOUNDED[name]))
    module = tight(model, *tagged(labelled=[2, 1, 3, 1]))
    batches = [tagged(), tagged(labelled=[6] * 4), tagged(labelled=[1, 0, 0, 0]), tagged(3, 5)]
    assert_same_steps(module, plain, batches)
    assert count_plans(module) == 1 and not facts(module)["leaves"]


@pytest.mark.parametrize("first", [[0, 0, 0, 0], [1, 0, 0, 0], [3, 2, 1, 0]])
def test_code_that_tests_for_an_empty_pick_goes_its_own_way(first):
    def loss(net, h, y):
        picked = h[y >= 0]
        return (
            mean_loss(net, h)
            if picked.shape[0] == 0
            else net.b(picked[:2]).sum() / picked[:2].shape[0]
        )

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged(labelled=first))
    counts = ([0, 0, 0, 0], [2, 2, 0, 1], [0, 1, 0, 0], [6, 6, 6, 6], [0, 0, 0, 0])
    assert_same_steps(module, plain, [tagged(labelled=each) for each in counts])


def test_the_budget_holds_when_a_mask_picks_everything():
    def loss(net, h, y):
        return net.wide(h[y >= 0]).tanh().square().sum()

    others = fxmeta.measure_peak(lambda: None)
    model = Tagger(loss, wide=nn.Linear(8, 512))
    module = tight(model, *tagged(length=64, labelled=[1, 2, 1, 1]), measure=True)
    batch = tagged(length=64, labelled=[64] * 4)
    peak = fxmeta.measure_peak(lambda: (module(*batch).backward(), model.zero_grad())) - others
    assert 0.8 * module.plan.peak_bytes < peak <= module.plan.budget


def test_a_size_without_a_bound_is_planned_again_only_when_it_grows():
    def loss(net, h, y):
        return mean_loss(net, h.flatten(0, 1).repeat_interleave(y.flatten().clamp(min=0), 0))

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged(labelled=[4] * 4))
    assert_same_steps(module, plain, [tagged(labelled=[1] * 4), tagged(labelled=[2] * 4)])
    assert count_plans(module) == 1
    x, y = tagged(labelled=[6] * 4)
    assert_same_steps(
        module, plain, [(x, y * 0 + 4), (x, (y * 0 + 4).index_fill(1, torch.tensor(0), 5))]
    )
    assert count_plans(module) == 2


@pytest.mark.filterwarnings("ignore:.*(runs as it is|keeps being planned)")
@pytest.mark.parametrize("is_early", [True, False])
def test_sizes_that_grow_and_shrink_with_one_count(is_early):
    def loss(net, h, y):
        count, rows = h[y >= 0 if is_early else h[..., 0] > 0].shape[0], h.flatten(0, 1)
        return net.b(rows[:count]).sum() + net.b(rows[count:]).square().sum()

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged())
    assert_same_steps(module, plain, [tagged() for _ in range(10)])
    assert count_plans(module) <= 5


def test_a_counter_of_picked_rows_needs_no_plan_for_each_value():
    def loss(net, h, y):
        net.seen += len(picked := h[y >= 0])
        return mean_loss(net, picked)

    model, plain = twins(Tagger(loss, seen=0))
    module = roomy(model, *tagged())
    assert_same_steps(module, plain, [tagged() for _ in range(5)])
    assert model.seen == plain.seen and count_plans(module) == 1


def test_a_loss_of_nothing_where_the_model_can_tell():
    def loss(net, h, y):
        return F.mse_loss(net.b(h[y >= 0])[:, :1].squeeze(), y[y >= 0].double()).nan_to_num()

    model, plain = twins(Tagger(loss))
    assert_same_steps(roomy(model, *tagged()), plain, [tagged(labelled=[0] * 4), tagged()])


def test_picked_rows_go_through_a_chunked_loss():
    def loss(net, h, y):
        return F.cross_entropy(net.head(h[y >= 0]), y[y >= 0], reduction="sum")

    model, plain = twins(Tagger(loss, head=nn.Linear(8, 4096)))
    module = tight(model, *tagged(length=256))
    assert has_chunked_loss(module.plan.stages.graph)
    counts = ([256] * 4, [0, 1, 0, 0], [0] * 4, [100, 3, 0, 7])
    assert_same_steps(module, plain, [tagged(length=256, labelled=each) for each in counts])


def test_a_number_that_is_read_is_no_constant():
    def loss(net, h, y):
        longest = (y >= 0).sum(1).max().item()
        assert longest <= y.shape[1]
        net.longest = longest
        return mean_loss(net, h[:, :longest]) / longest, longest

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged(labelled=[5, 1, 1, 1]))
    for longest in (2, 4, 3):
        batch = tagged(labelled=[1, longest, 1, 1])
        torch.testing.assert_close(module(*batch), plain(*batch))
        assert module.longest == longest
    assert count_plans(module) == 1


# Checks and switches.


def checks_labels(net, h, y):
    if y.max() >= 5:
        raise ValueError(f"The label {y.max()} of {y.shape[0]} rows is no class")
    return mean_loss(net, h)


def checks_activations(net, h, y):
    h = F.dropout(net.norm(h.transpose(1, 2)).transpose(1, 2))
    for _ in range(2):
        h = net.a(h)
        if not h.isfinite().all():
            raise FloatingPointError("not finite")
    return mean_loss(net, h)


def checks_a_distribution(net, h, y):
    return torch.distributions.Normal(h, 1.0).log_prob(h.detach() + 1).mean() + mean_loss(net, h)


def shows_a_real_number(net, h, y):
    if h.isnan().any():
        raise ArithmeticError(f"the largest is {h.max().item()}")
    return mean_loss(net, h)


@pytest.mark.parametrize(
    "loss", [checks_labels, checks_activations, checks_a_distribution, shows_a_real_number]
)
@pytest.mark.parametrize("plan", [roomy, lambda model, *args: fxmeta.capture(model, args)])
def test_a_check_raises_the_models_own_error_and_training_goes_on(loss, plan):
    model, plain = twins(Tagger(loss, norm=nn.BatchNorm1d(8)))
    module, (x, y) = plan(model, *tagged()), tagged()
    errors = []
    for each in (module, twins(plain)[1]):
        with pytest.raises((ValueError, ArithmeticError)) as caught:
            each(x * torch.nan, y + 7)
        errors.append((caught.type, str(caught.value).partition("tensor(")[0]))
    assert errors[0] == errors[1]
    for each in (module, plain):
        torch.manual_seed(0)
        each(x, y).backward()
    torch.testing.assert_close(model.a.weight.grad, plain.a.weight.grad)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_switch_goes_the_other_way_from_the_state_before_the_call():
    def loss(net, h, y):
        h = net.counting(F.dropout(net.norm(h.transpose(1, 2)).transpose(1, 2)))
        h = h.sin() if h.sum() * 0 + y[0, 0] > 0 else h.cos()
        return mean_loss(net, F.dropout(h))

    model, plain = twins(Tagger(loss, norm=nn.BatchNorm1d(8), counting=Counting()))
    module = tight(model, *tagged(), leaves=[Counting])
    batches = [tagged(labelled=[count, 1, 1, 1]) for count in (1, 0, 0, 1, 0)]
    assert_same_steps(module, plain, batches)
    assert count_plans(module) == 2 and model.counting.calls == 5


def test_reads_of_the_inputs_come_before_any_weight_and_count_only_where_the_model_gets():
    def loss(net, h, y):
        if h.mean() < 0.9:
            assert y.max() < 5
        return mean_loss(net, h)

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged())
    ops = [n.target for n in graph_in_use(module).nodes if n.op == "call_function"]
    assert [op.index for op in ops[: ops.index(aten.linear.default)] if isinstance(op, Read)] == [1]
    for each in (model, plain):
        nn.init.constant_(each.a.bias, 5)
    x, y = tagged()
    assert_same_steps(module, plain, [(x, y + 7)])


class Stepped(nn.Module):
    def forward(self, h, y):
        for _ in range(int(y[0, 0])):
            h = h.sin()
        return h


def test_a_switch_that_keeps_changing_becomes_a_leaf():
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, net.c(h, y)), c=Stepped()))
    x, y = tagged()
    module = roomy(model, x, y * 0)
    with warnings.catch_warnings(action="ignore"):
        assert_same_steps(module, plain, [(x, y * 0 + count) for count in range(12)])
    assert count_plans(module) <= 5


def test_a_captured_graph_refuses_the_other_way_of_a_switch():
    model, (x, y) = Tagger(lambda net, h, y: h.sum() if y.min() < 0 else h.mean()), tagged()
    graph = fxmeta.capture(model, (x, y))
    with pytest.raises(ValueError, match=r"lead forward another way.*test_values"):
        graph(x, y.abs())


@pytest.mark.parametrize("build", [models.llama, models.bert])
def test_an_all_ones_mask_is_a_switch(build):
    example, padded = build(), build().kwargs
    model, plain = twins(example.model)
    full = padded | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    module = fitted((model, (), full))

    def has_mask():
        attention = aten.scaled_dot_product_attention.default
        return any(
            len(n.all_input_nodes) > 3 for n in graph_in_use(module).nodes if n.target is attention
        )

    for batch in (full, padded, full, {name: x[:1] for name, x in full.items()}, padded):
        assert_same_steps(module, plain, [batch])
        assert has_mask() == (batch is padded)
    assert count_plans(module) == 2 and "attention_mask to be all ones" in str(module.plan)
    torch.testing.assert_close(fxmeta.capture(model, (), full)(**padded).loss, plain(**padded).loss)


def test_a_rotary_table_grows_and_shrinks():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    example = models.llama(layers=1, rope_parameters=rope, initializer_range=0.3)
    example.model.model.rotary_emb.original_max_seq_len = 8
    example.model.model.rotary_emb.max_seq_len_cached = 8
    example.model.config.max_position_embeddings = 8
    model, plain = twins(example.model)
    batches = [models.text_batch(2, length, 32, padded=False) for length in (24, 6, 12, 24)]
    assert_same_steps(fitted((model, (), batches[0])), plain, batches)


# Real control flow.


@pytest.mark.parametrize("way", ["tolist", "iterate", "any", "all"])
def test_experts_in_a_loop_become_a_leaf(way):
    layers = nn.Sequential(Experts(way), nn.Linear(8, 64), nn.Linear(64, 8), Experts(way))
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, net.layers(h)), layers=layers))
    members, module = dict(vars(nn.Module)), tight(model, *tagged())
    assert_same_steps(module, plain, [tagged(), tagged(2, 2), tagged()])
    assert dict(vars(nn.Module)) == members
    assert list(facts(module)["leaves"]) == ["layers.*"] and count_plans(module) == 1
    assert "layers.* runs as it is" in str(module.plan) and "looking.py" in str(module.plan)


class Router(nn.Linear):
    def forward(self, x):
        choice = super().forward(x).argmax(-1)
        return choice.argsort(stable=True), choice.bincount(minlength=2).tolist()


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.one, self.two = Router(8, 2), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        order, counts = self.router(x)
        first, second = x[order].split(counts)
        return torch.cat([self.one(first), self.two(second)])


class Picking(nn.Module):
    def forward(self, x):
        return x[[i for i, value in enumerate(x[:, 0].tolist()) if value > 0]]


class Pooled(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean(0)


@pytest.mark.parametrize("block", [Grouped, lambda: Pooled(Picking(), nn.Tanh())])
def test_a_leaf_whose_results_vary_gives_way_to_the_module_around_it(block):
    model, plain = twins(Tagger(lambda n, h, y: mean_loss(n, n.c(h.flatten(0, 1))), c=block()))
    with warnings.catch_warnings(action="ignore"):
        module = roomy(model, *tagged())
        assert_same_steps(module, plain, [tagged() for _ in range(4)])
    leaves = [n.meta["module"] for n in graph_in_use(module).nodes if n.meta.get("opaque")]
    assert leaves == ["c"]


class Noisy(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.layer, self.way = nn.Linear(8, 8), way
        self.torchs, self.pythons = torch.Generator().manual_seed(0), random.Random(0)

    def noise(self, x):
        if self.way == "python":
            return x * self.pythons.random()
        if self.way == "numpy":
            return x * float(x.detach().numpy().max())
        own = self.torchs if self.way == "generator" else torch.Generator().manual_seed(1)
        return x * torch.rand(x.shape, generator=own)

    def forward(self, x):
        return self.layer(self.noise(x))


@pytest.mark.parametrize("way", ["generator", "new generator", "python", "numpy"])
def test_a_method_is_a_leaf_without_the_rest_of_its_module(way):
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, net.c(h)), c=Noisy(way)))
    module = tight(model, *tagged())
    assert_same_steps(module, plain, [tagged(), tagged(3, 4), tagged()])
    assert list(facts(module)["leaves"]) == ["c.noise"]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def maybe(self, x, y):
        return self.layer(x) if (x.sum() * 0 + y[0, 0]).item() < 0 else x * 2

    def forward(self, x, y):
        return self.maybe(x, y)


def test_a_method_that_turns_to_other_weights_later_trains_them():
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, net.c(h, y)), c=Gated()))
    module = tight(model, *tagged())
    assert list(facts(module)["leaves"]) == ["c.maybe"]
    assert_same_steps(module, plain, [tagged(labelled=[n, 1, 1, 1]) for n in (1, 0, 1, 0)])


class Penalty(nn.Linear):
    def forward(self, h, y):
        found = [int(label) for label in (y[:, 0] + h[0, 0, 0] * 0).tolist() if label > 1]
        return super().forward(h)[..., found].square().mean() if found else h.new_zeros(())


@pytest.mark.parametrize("leaves", [(), [Penalty]])
@pytest.mark.parametrize("first", [[0] * 4, [6] * 4])
def test_a_leaf_that_gives_a_constant_on_some_values_and_a_gradient_on_others(first, leaves):
    def loss(net, h, y):
        return mean_loss(net, h) + net.c(h, y)

    model, plain = twins(Tagger(loss, c=Penalty(8, 5)))
    module = roomy(model, *tagged(labelled=first), leaves=leaves)
    assert_same_steps(module, plain, [tagged(labelled=[n] * 4) for n in (0, 6, 0, 6)])


@pytest.mark.filterwarnings("ignore:.*(runs as it is|keeps being planned)")
def test_a_list_is_one_read_however_long():
    def loss(net, h, y):
        lengths = (y >= 0).sum(1).tolist()
        return sum(net.b(row[:n]).sum() / (n + 1) for row, n in zip(h, lengths, strict=True))

    model, plain = twins(Tagger(loss))
    module = roomy(model, *tagged(labelled=[3, 2, 0, 1]))
    assert sum(isinstance(node.target, Read) for node in graph_in_use(module).nodes) == 1
    batches = [tagged(labelled=[n, 2, 6 - n, 1]) for n in (3, 0, 1, 6, 5, 4, 2)]
    assert_same_steps(module, plain, batches)


def test_an_op_that_needs_values_is_a_leaf_by_itself():
    model, plain = twins(Tagger(lambda net, h, y: net.b(h).flatten(0, 1).T.cov().square().sum()))
    module = roomy(model, *tagged())
    assert_same_steps(module, plain, [tagged(), tagged(3, 4)])
    assert list(facts(module)["leaves"]) == ["cov in the model"]


class Dropping(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            if torch.rand(()) >= 0.5:
                x = layer(x).tanh()
        return x


def test_layer_drop_warns_of_its_share_and_is_planned_for_all_layers():
    layers = Dropping(nn.Linear(8, 8) for _ in range(12))
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, net.c(h)), c=layers))
    with pytest.warns(UserWarning, match=r"9\d% of the model's work .* c branches on a random"):
        module = roomy(model, *tagged(length=512), optimizer=None, measure=True)
    assert_same_steps(module, plain, [tagged() for _ in range(3)])
    others, (x, _) = fxmeta.measure_peak(lambda: None), tagged(length=512)

    def every_layer():
        h = plain.a(x).tanh()
        for layer in plain.c:
            h = layer(h).tanh()
        mean_loss(plain, h).backward()
        plain.zero_grad()

    assert fxmeta.measure_peak(every_layer) - others <= module.plan.peak_bytes


def test_a_leaf_that_keeps_more_than_it_was_planned_for_warns():
    model = Tagger(lambda net, h, y: mean_loss(net, net.c(h, y)), c=Stepped())
    x, y = tagged(length=512)
    module = roomy(model, x, y * 0 + 2, leaves=[Stepped], budget="4MiB")
    with warnings.catch_warnings(action="error"):
        module(x, y * 0 + 3).backward()
    with pytest.warns(UserWarning, match="The leaf c takes more memory"):
        module(x, y * 0 + 40).backward()


class Matcher(nn.Module):
    @torch.no_grad()
    def forward(self, h, y):
        picked = h[y == 9]
        return (picked @ picked.T).sum() + h.max().item()


def test_a_leaf_whose_temporaries_grow_warns():
    model = Tagger(lambda net, h, y: mean_loss(net, h * net.c(h, y)), c=Matcher())
    x, y = tagged(length=256)
    module = roomy(model, x, y, budget="2MiB")
    with pytest.warns(UserWarning, match="The leaf c takes more memory"):
        module(x, y * 0 + 9)


def test_a_cast_of_a_layer_that_changes_nothing():
    def casts(net, h, y):
        net.b = net.b.to(torch.float64)
        return mean_loss(net, h)

    def casts_in_a_leaf(net, h, y):
        return casts(net, h, y) / h.max().item()

    for loss in (casts, casts_in_a_leaf):
        model, plain = twins(Tagger(loss))
        with warnings.catch_warnings(action="ignore"):
            assert_same_steps(roomy(model, *tagged()), plain, [tagged()])


def test_the_whole_model_is_the_last_resort():
    model, plain = twins(Tagger(lambda net, h, y: mean_loss(net, h / h.max().item())))
    with pytest.warns(UserWarning, match="100% of the model's work"):
        module = roomy(model, *tagged())
    assert_same_steps(module, plain, [tagged(), tagged(3, 4)])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.gru(packed)[1][0]


@pytest.mark.parametrize("leaves", [(), [Packed]])
def test_a_leaf_is_tried_on_the_examples_values(leaves):
    def loss(net, h, y):
        return mean_loss(net, net.c(h, (y >= 0).sum(1)))

    model, plain = twins(Tagger(loss, c=Packed()))
    with warnings.catch_warnings(action="ignore"):
        module = roomy(model, *tagged(), leaves=leaves, measure=True)
    assert_same_steps(module, plain, [tagged(), tagged(3, 4)])
    assert count_plans(module) == 1


# Stock models.


@pytest.mark.parametrize("build", [llava, qwen2_vl])
def test_images_may_be_anywhere_in_the_text(build):
    example = build()
    plain = copy.deepcopy(example.model)
    module = fitted(example)
    assert_same_steps(module, plain, [example.kwargs] * 2)  # Qwen2-VL's first call sets a state.
    plans = count_plans(module)
    assert_same_steps(module, plain, [build(start=3, seed=1).kwargs, build(length=9).kwargs])
    assert count_plans(module) == plans and facts(module)["leaf_share"] < 0.01


def test_a_speech_model_masks_time_as_it_does_by_itself():
    example = wav2vec2(mask_time_prob=0.3, mask_time_length=2)
    plain = copy.deepcopy(example.model)
    module = fitted(example)
    assert_same_steps(module, plain, [example.kwargs, wav2vec2(seed=1, length=700).kwargs])
    assert count_plans(module) == 1
    assert list(facts(module)["leaves"]) == ["wav2vec2._mask_hidden_states"]


@pytest.mark.parametrize("build", [models.resnet, models.unet])
def test_image_sides_vary_within_the_examples(build):
    example = build(side=48)
    plain = copy.deepcopy(example.model)
    module = fitted(example)
    for height, width in ((48, 48), (32, 48), (40, 24)):

        def cut(x, height=height, width=width):
            return x[..., :height, :width] if x.ndim > 2 else x

        batch = {name: cut(x) for name, x in example.kwargs.items()} or tuple(
            map(cut, example.args)
        )
        assert_same_steps(module, plain, [batch])
    assert count_plans(module) == 1


# Without values.


def test_on_meta_a_profile_passes_the_checks_and_says_what_it_assumed():
    with torch.device("meta"):
        model = Tagger(checks_activations, norm=nn.BatchNorm1d(8))
        batch = torch.empty(4, 6, 8).double(), torch.empty(4, 6).long()
        picking, llama = Tagger(BOUNDED["labelled_tokens"]), models.llama()
    assert "assumes that the model" in str(profile := fxmeta.profile(model, batch))
    assert "reads True" in profile.to_dict()["values"]["assumed"][0]
    assert "assumes that attention_mask has padding" in str(fxmeta.profile(*llama))
    real = fxmeta.profile(Tagger(BOUNDED["labelled_tokens"]), tagged())
    assert fxmeta.profile(picking, batch).peak_bytes == real.peak_bytes


def test_on_meta_a_fault_behind_a_check_is_not_blamed_on_the_check():
    def loss(net, h, y):
        assert h.isfinite().all()
        return net.a(h) @ h

    with torch.device("meta"), pytest.raises(RuntimeError, match=r"size|shape|dim"):
        fxmeta.profile(Tagger(loss), (torch.empty(4, 6, 8).double(), torch.empty(4, 6).long()))
