"""Mixtures of experts: transformers' stock ones, and a user's own."""

import torch
import torch.nn.functional as F
from torch import nn

import shardsolve
from support.models import Example, _decoder_sizes, _seeded, _stock, text_batch

STOCK = {
    "mixtral": ("MixtralForCausalLM", dict(num_local_experts=4)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", dict(num_experts=4, moe_intermediate_size=24)),
    "gpt_oss": ("GptOssForCausalLM", dict(num_local_experts=4, head_dim=8, sliding_window=4)),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        dict(
            n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=0, q_lora_rank=16,
            kv_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8,
            moe_intermediate_size=24, num_key_value_heads=4,
        ),
    ),
}  # fmt: skip


@_seeded
def stock_experts(name, *, layers=1, width=32, rows=4, length=12, padded=True, **config):
    """Two of four experts for each token, with a balancing loss if the model has one."""
    model_class, settings = STOCK[name]
    sizes = _decoder_sizes(layers, width, 24, 4, 2, 96) | {"num_experts_per_tok": 2}
    balancing = {"output_router_logits": name != "deepseek_v3", "use_cache": False}
    model = _stock(model_class, **sizes | settings | balancing | config)
    return Example(model, kwargs=text_batch(rows, length, 96, padded))


class LoopedExperts(nn.Module):
    def __init__(self, experts=4, width=8, hidden=6, dropout=0.0):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)
        self.bias = nn.Parameter(torch.randn(experts, width))

    def forward(self, gates, tokens, chosen):
        result = torch.zeros_like(tokens)
        for expert, weights in enumerate(zip(self.up, self.down, self.bias, strict=True)):
            token, slot = torch.where(chosen == expert)
            made = _expert(tokens[token], *weights) * gates[token, slot, None]
            result = result.index_add(0, token, made)
        return result


def _expert(rows, up, down, bias):
    return F.gelu(rows @ up) @ down + bias


def looped_rule(op):
    up, down, bias, gates, tokens, chosen = op.operands
    return shardsolve.expert_factors(
        op, _run, tokens=tokens, chosen=chosen, gates=gates, hidden={up: -1, down: 1}, added=[bias]
    )


def _run(rows, sizes, *weights):
    return torch.cat([_expert(*each) for each in zip(rows.split(sizes), *weights, strict=True)])


class GroupedExperts(nn.Module):
    """Separate gate and up matrices, and routing that isn't transformers'."""

    def __init__(self, experts=4, width=8, hidden=16, fault=""):
        super().__init__()
        self.gate, self.up = (nn.Parameter(torch.randn(experts, width, hidden) / 4) for _ in "gu")
        self.down, self.fault = nn.Parameter(torch.randn(experts, hidden, width) / 4), fault

    def forward(self, tokens, chosen, gates):
        experts, order = len(self.up), chosen.flatten().argsort()
        ends = chosen.float().histc(experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
        if self.fault == "none, but counted":
            ends = chosen.flatten().bincount(minlength=experts).cumsum(0).int()
        ends = ends.clamp(max=10**6) if self.fault == "capacity" else ends
        token = order // chosen.shape[1]
        scales = gates.flatten() if self.fault == "unsorted gates" else gates.flatten()[order]
        scales = scales.detach() if self.fault == "detached gates" else scales
        rows = tokens[token] * scales[:, None] if self.fault == "gates first" else tokens[token]
        gate, up = (F.grouped_mm(rows, weight, offs=ends) for weight in (self.gate, self.up))
        made = F.grouped_mm(F.silu(gate) * up, self.down, offs=ends)
        made = made if self.fault == "gates first" else made * scales[:, None]
        if self.fault == "none, but counted":
            return tokens.new_zeros(tokens.shape).index_add(0, token, made)
        return torch.zeros_like(tokens).index_add(0, token, made)


class Routed(nn.Module):
    """Layers of experts whose routing is an input."""

    def __init__(self, layers=2, experts=8, width=64, hidden=128):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(width, experts) for _ in range(layers))
        self.layers = nn.ModuleList(GroupedExperts(experts, width, hidden) for _ in range(layers))

    def forward(self, x, chosen):
        for router, layer in zip(self.routers, self.layers, strict=True):
            x = x + layer(x, chosen, router(x).softmax(-1).gather(1, chosen)).tanh()
        return x.square().mean()


class WindowedExperts(nn.Module):
    """A layer with a sliding window and experts, in PyTorch alone."""

    def __init__(self):
        super().__init__()
        self.qkv, self.router, self.experts = nn.Linear(8, 24), nn.Linear(8, 4), GroupedExperts()

    def forward(self, x):
        at = torch.arange(x.shape[1], device=x.device)
        mask = (at <= at[:, None]) & (at[:, None] - at < 9)
        tokens = F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), mask)
        gates, chosen = self.router(tokens := tokens.flatten(0, 2)).softmax(-1).topk(2)
        return self.experts(tokens, chosen, gates).square().mean()


@_seeded
def windowed_experts():
    return Example(WindowedExperts(), (torch.randn(1, 40, 8),))
