import torch
import torch.nn.functional as F
from torch import nn

import shardruntime
import shardsolve


# --8<-- [start:rule]
class MyExperts(nn.Module):
    def __init__(self, experts, width, hidden):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, tokens, chosen, gates):
        result = torch.zeros_like(tokens)
        for expert in range(len(self.up)):
            token, slot = torch.where(chosen == expert)
            made = F.gelu(tokens[token] @ self.up[expert]) @ self.down[expert]
            result = result.index_add(0, token, made * gates[token, slot, None])
        return result


def run_experts(rows, sizes, up, down):
    groups = zip(rows.split(sizes), up, down, strict=True)
    return torch.cat([F.gelu(group @ first) @ second for group, first, second in groups])


@shardsolve.register_rule(MyExperts)
def my_experts(op):
    up, down, tokens, chosen, gates = op.operands
    return shardsolve.expert_factors(
        op, run_experts, tokens=tokens, chosen=chosen, gates=gates, hidden={up: 2, down: 1}
    )


tokens = torch.randn(7, 8, dtype=torch.float64, requires_grad=True)
gates = torch.rand(7, 2, dtype=torch.float64, requires_grad=True)
shardsolve.check_rule(MyExperts(4, 8, 6).double(), tokens, torch.randint(4, (7, 2)), gates)
# --8<-- [end:rule]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(1024, 16), MyExperts(16, 1024, 1024)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        return self.experts(x, chosen, gates).square().mean()


with torch.device("meta"):
    model, args = Block(), (torch.empty(2048, 1024),)
print(shardruntime.plan(model, args, mesh=4, cluster="h100", leaves=[MyExperts]))
