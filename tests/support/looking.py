"""Small models that look at values, and stock ones that do."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from support.models import Example, _seeded, _stock, text_batch
from support.parity import assert_close, assert_same_gradients, assert_same_state


class Tagger(nn.Module):
    """`loss(net, hidden, labels)` follows its first layer. A negative label is padding."""

    def __init__(self, loss, **attributes):
        super().__init__()
        self.a, self.b, self.loss = nn.Linear(8, 8), nn.Linear(8, 5), loss
        for name, value in attributes.items():
            setattr(self, name, value)
        self.double()

    def forward(self, x, labels):
        return self.loss(self, self.a(x).tanh(), labels)


def tagged(rows=4, length=6, labelled=None):
    """A batch for a `Tagger`. `labelled` has the number of labels in each row."""
    labelled = torch.randint(1, length + 1, (rows,)) if labelled is None else torch.tensor(labelled)
    labels = torch.randint(1, 5, (len(labelled), length))
    labels[torch.arange(length) >= labelled[:, None]] = -100
    return torch.randn(len(labelled), length, 8).double(), labels


def assert_same_steps(module, plain, batches, own=lambda batch: batch):
    """Both get the same random numbers. `own` gives this rank's part of a batch."""
    for index, batch in enumerate(batches):
        losses, states = [], []
        for model, given in ((module, own(batch)), (plain, batch)):
            torch.manual_seed(index), random.seed(index), np.random.seed(index)
            output = model(**given) if isinstance(given, dict) else model(*given)
            losses.append(getattr(output, "loss", output))
            losses[-1].backward()
            states.append((random.random(), np.random.rand()))
        assert_close(*losses, f"loss {index}")
        assert_same_gradients(module, plain)
        assert_same_state(module, plain)
        assert states[0] == states[1]
        module.zero_grad()
        plain.zero_grad()


def _labelled_tokens(net, h, y):
    return F.cross_entropy(net.b(h[y >= 0]), y[y >= 0])


def _flattened_first(net, h, y):
    keep = y.view(-1) >= 0
    return F.cross_entropy(net.b(h.view(-1, 8)[keep]), y.view(-1)[keep])


def _by_activation(net, h, y):
    return net.b(h[h[..., 0] > 0]).square().sum()


def _written_back(net, h, y):
    keep, h = y >= 0, h.clone()
    h[keep] = net.a(h[keep])
    return net.b(h).square().mean()


def _divided_by_count(net, h, y):
    picked = net.b(h).masked_select((y >= 0)[..., None])
    return picked.square().sum() / (float(len(picked)) + 1) * int(0.7 * len(picked))


def _by_nonzero(net, h, y):
    rows, places = torch.where(y > 1)
    return net.b(h[rows, places]).square().sum() + h[y.nonzero()[:, 0]].sum()


def _mask_in_second_place(net, h, y):
    return net.b(h[:, y[0] >= 0]).square().sum()


def _unique(net, h, y):
    values, inverse, counts = y.unique(return_inverse=True, return_counts=True)
    weights = values.clamp(min=1) / counts
    return (net.b(h).sum(-1) * weights[inverse]).sum()


def _runs(net, h, y):
    _, counts = y.unique_consecutive(return_counts=True)
    return net.b(h).sum() * counts.double().square().mean()


def _histogram(net, h, y):
    return (net.b(h) * y.clamp(min=0).flatten().bincount(minlength=5)).sum()


def _ctc(net, h, y):
    keep, logs = y >= 0, net.b(h.repeat(1, 2, 1)).log_softmax(-1).transpose(0, 1)
    steps = torch.full((y.shape[0],), logs.shape[0])
    return F.ctc_loss(logs, y.masked_select(keep), steps, keep.sum(-1))


def _padded_ctc(net, h, y):
    logs = net.b(h.repeat(1, 2, 1)).log_softmax(-1).transpose(0, 1)
    steps = torch.full((y.shape[0],), logs.shape[0])
    return F.ctc_loss(logs, y.clamp(min=1), steps, (y >= 0).sum(-1), reduction="sum")


def _picked_twice(net, h, y):
    return (rows := net.b(h[y >= 0]))[rows[:, 0] > 0].sum() + h.mean()


def _counted_apart(net, h, y):
    keep, h = y >= 0, h.clone()
    h[keep] = net.a.bias.repeat(int(keep.sum()), 1) * h[keep]
    moved = h.new_zeros(h.shape[0], h.shape[1] + 1, 8)
    moved[F.pad(keep, (1, 0)).nonzero(as_tuple=True)] = h[keep.nonzero(as_tuple=True)]
    return net.b(moved.cumsum(1)).square().sum()


def _index_filled(net, h, y):
    return net.b(h.index_fill(2, torch.tensor([1, 3]), net.a.bias[0])).square().mean()


# Each is served by its first plan, whatever the labels.
BOUNDED = {
    loss.__name__[1:]: loss
    for loss in (
        _labelled_tokens, _flattened_first, _by_activation, _written_back, _divided_by_count,
        _by_nonzero, _mask_in_second_place, _unique, _runs, _histogram, _ctc, _padded_ctc,
        _picked_twice, _counted_apart, _index_filled,
    )
}  # fmt: skip


class Experts(nn.Module):
    """Top-1 experts in a loop, which skips those without tokens in one of several ways."""

    def __init__(self, way="tolist", count=4):
        super().__init__()
        self.way, self.gate = way, nn.Linear(8, count, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(count))

    def forward(self, x):
        weight, choice = (4 * self.gate(x)).softmax(-1).max(-1)
        y, every = torch.zeros_like(x), range(len(self.experts))
        used = {"tolist": lambda: choice.unique().tolist(), "iterate": choice.unique}
        for index in used.get(self.way, lambda: every)():
            chosen = choice == index
            if self.way == "any" and not chosen.any():
                continue
            y[chosen] = self.experts[index](x[chosen])
        return y * weight[..., None]


def _small(**sizes):
    return {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2} | sizes


@_seeded
def llava(*, start=1, rows=2, length=10, layers=1):
    model = _stock(
        "LlavaForConditionalGeneration",
        vision_config=_small(
            model_type="clip_vision_model", num_hidden_layers=2, image_size=16, patch_size=8
        ),
        text_config=_small(model_type="llama", num_hidden_layers=layers, vocab_size=50),
        image_token_index=49,
        image_seq_length=4,
    )
    batch = text_batch(rows, length, 48, padded=False)
    batch["input_ids"][:, start : start + 4] = 49
    return Example(model, (), batch | {"pixel_values": torch.randn(rows, 3, 16, 16)})


@_seeded
def qwen2_vl(*, start=1, rows=2, length=12, layers=1, grid=(1, 4, 4)):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    model = _stock(
        "Qwen2VLForConditionalGeneration",
        vision_config=dict(depth=1, embed_dim=16, hidden_size=16, num_heads=2, patch_size=2),
        text_config=_small(
            num_hidden_layers=layers, num_key_value_heads=2, vocab_size=50, rope_parameters=rope,
            bos_token_id=1, eos_token_id=2,
        ),
        image_token_id=49,
    )  # fmt: skip
    batch, patches = text_batch(rows, length, 48, padded=False), grid[1] * grid[2]
    batch["input_ids"][:, start : start + patches // 4] = 49
    batch |= {
        "attention_mask": torch.ones_like(batch["input_ids"]),
        "mm_token_type_ids": (batch["input_ids"] == 49).int(),
        "pixel_values": torch.randn(rows * patches, 24),
        "image_grid_thw": torch.tensor([grid] * rows),
    }
    return Example(model, (), batch)


@_seeded
def wav2vec2(*, rows=2, length=800, layers=2, **config):
    quiet = ("hidden", "attention", "activation", "final", "feat_proj")
    settings = _small(
        num_hidden_layers=layers, vocab_size=12, conv_dim=(8, 8), conv_stride=(5, 4),
        conv_kernel=(10, 4), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
        layerdrop=0.0, mask_time_prob=0.0, **{f"{name}_dropout": 0.0 for name in quiet},
    )  # fmt: skip
    model = _stock("Wav2Vec2ForCTC", **settings | config)
    labels = torch.randint(1, 12, (rows, 6))
    labels[0, int(torch.randint(1, 6, ())) :] = -100
    return Example(model, (), {"input_values": torch.randn(rows, length), "labels": labels})


def twins(model):
    return model, copy.deepcopy(model)
