"""What trains unchanged: each kind of model, on one device and on two ranks, against plain PyTorch.

Each is planned on one batch and runs three others. A row says how many plans that took, what
capture made a leaf of, and a rank's share of the FLOPs under `fsdp`.
"""

import copy
import sys
import warnings

import measuring  # noqa: F401  It sets the threads and the import path.
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ckptsolve
import fxmeta
import shardruntime
from fxmeta.costing import value_facts
from support import looking, models
from support.models import Example, _seeded, _stock, text_batch
from support.parity import count_plans
from support.ranks import Pool

LENGTHS = (16, 12, 16, 9)


class Denoiser(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, noise, **inputs):
        return F.mse_loss(self.net(**inputs).sample, noise)


def latents(side, height=None):
    return torch.randn(4, 4, height or side, side)


@_seeded
def unet(step):
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, cross_attention_dim=16, norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    sides = ((24, 24), (16, 16), (24, 16), (12, 20))[step]
    batch = {"sample": latents(*sides), "noise": latents(*sides)}
    batch |= {"timestep": torch.randint(1000, (4,)), "encoder_hidden_states": torch.randn(4, 7, 16)}
    return Example(Denoiser(net), (), batch)


@_seeded
def dit(step):
    from diffusers import DiTTransformer2DModel

    net = DiTTransformer2DModel(2, 8, num_layers=2, sample_size=16, num_embeds_ada_norm=10)
    for module in net.modules():
        if hasattr(module, "dropout_prob"):  # Ranks draw other numbers than one process.
            module.dropout_prob = 0
    batch = {"hidden_states": latents(16), "noise": latents(16)}
    batch |= {"timestep": torch.randint(1000, (4,)), "class_labels": torch.randint(10, (4,))}
    return Example(Denoiser(net), (), batch)


def text(name, task="lm", **config):
    @_seeded
    def build(step):
        batch = text_batch(4, LENGTHS[step], 48)
        batch["input_ids"] = batch["input_ids"].clamp(min=3).index_fill(1, torch.tensor(2), 2)
        if task == "classify":
            batch["labels"] = torch.randint(2, (4,))
        if task == "unpadded" and step < 3:
            batch["attention_mask"].fill_(1)
        return Example(_stock(name, vocab_size=48, **config), (), batch)

    return build


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
MODELS = {
    "Llama, with masks of ones and then padding": text("LlamaForCausalLM", "unpadded", **HEADS),
    "Llama, with a dynamic rotary table": text(
        "LlamaForCausalLM", **HEADS, max_position_embeddings=10, rope_parameters=DYNAMIC
    ),
    "Mixtral, with experts in a loop": text(
        "MixtralForCausalLM", **HEADS, num_local_experts=4, experts_implementation="eager"
    ),
    "JetMoE": text("JetMoeForCausalLM", **SMALL, num_key_value_heads=2, kv_channels=8),
    "XLM": text(
        "XLMWithLMHeadModel", emb_dim=32, n_layers=2, n_heads=4, dropout=0.0, attention_dropout=0.0
    ),
    "mBART's classifier": text("MBartForSequenceClassification", "classify", **BART),
    "BigBird, on short rows": text("BigBirdForMaskedLM", **SMALL, **STILL, num_attention_heads=4),
    "Llava": lambda step, seed: looking.llava(start=step, rows=4, layers=2, seed=seed),
    "Qwen2-VL": lambda step, seed: looking.qwen2_vl(start=step, rows=4, layers=2, seed=seed),
    "Wav2Vec2 with CTC and SpecAugment": lambda step, seed: looking.wav2vec2(
        rows=4, mask_time_prob=0.2, mask_time_length=2, seed=seed
    ),
    "Wav2Vec2 with layer drop": lambda step, seed: looking.wav2vec2(
        rows=4, layerdrop=0.3, seed=seed
    ),
    "ResNet, at changing sides": lambda step, seed: models.resnet(side=48 - 8 * step, seed=seed),
    "diffusers' UNet, at changing sides": unet,
    "diffusers' DiT": dit,
}
# As with dropout, ranks equal one process only in distribution.
DRAWING = {"Wav2Vec2 with layer drop"}


def trained(name, plan):
    """The planned module after three steps that equal plain PyTorch's, and its plain twin."""
    example, *others = (MODELS[name](step, seed=step) for step in range(4))
    plain = copy.deepcopy(example.model)
    with warnings.catch_warnings(action="ignore"):
        module = plan(*example, budget="4GiB", measure=False)
        looking.assert_same_steps(module, plain, [other.kwargs for other in others])
    return module, plain, others[-1]


def flops(model, example):
    example.loss(model)  # The last step's state may need a plan, which can't be counted.
    with FlopCounterMode(display=False) as counter, warnings.catch_warnings(action="ignore"):
        example.loss(model).backward()
    return counter.get_total_flops()


def on_two_ranks(name, row):
    def plan(*example, **options):
        return shardruntime.parallelize(*example, mesh=2, strategy="fsdp", **options)

    if name in DRAWING:
        share = "not compared"
    else:
        module, plain, example = trained(name, plan)
        share = f"{flops(module, example) / flops(plain, example):.0%}"
    if dist.get_rank() == 0:
        print(f"{row} {share} |", flush=True)


def main():
    print("| Model | Plans | Leaves that capture made | Their FLOPs | A rank's FLOPs |")
    print("|---|---|---|---|---|", flush=True)
    ranks = Pool(2)
    for name in (name for name in MODELS if all(word in name for word in sys.argv[1:])):
        try:
            module = trained(name, ckptsolve.fit)[0]
        except fxmeta.CaptureError as error:
            print(
                f"| {name} | refused: {str(error).partition(' in forward')[0]} | | | |", flush=True
            )
            continue
        facts = value_facts(module.plan.stages.graph, module.plan.stages.device)
        leaves = ", ".join(f"`{path}`" for path in facts["leaves"])
        share = f"{facts['leaf_share']:.0%}" * bool(leaves)
        row = f"| {name} | {count_plans(module)} | {leaves} | {share} |"
        ranks.run(on_two_ranks, {"name": name, "row": row})


if __name__ == "__main__":
    main()
