"""`init=` with what `save_pretrained` wrote, against `from_pretrained`."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from fxmeta.hardware.peak import Rise
from shardruntime.weights.safetensors_files import saved_tensors
from shardruntime.weights.safetensors_mapping import SavedTensor
from support.models import Example
from support.parity import whole
from support.ranks import on_ranks, parallel

TEXT = {
    "vocab_size": 31, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2,
}  # fmt: skip
VISION = TEXT | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
# With more than ten experts, their order is not that of their names.
MODELS = {
    "MixtralForCausalLM": TEXT | {"num_local_experts": 11},
    "Qwen3MoeForCausalLM": TEXT | {"num_experts": 8, "moe_intermediate_size": 8},
    "GPTNeoXForCausalLM": TEXT | {"tie_word_embeddings": True},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "BertModel": TEXT,
}


def build(name, **sizes):
    import transformers

    cls = getattr(transformers, name)
    return cls(cls.config_class(**copy.deepcopy(MODELS[name]) | sizes))


def saved(name, folder, shard_size="1GB", **sizes):
    model = build(name, **sizes)
    for p in model.parameters():
        nn.init.normal_(p)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def edit(folder, change):
    file = folder / "model.safetensors"
    save_file(change({key: x.clone() for key, x in load_file(file).items()}), file)


def loaded(model, folder):
    with saved_tensors(model, folder) as found:
        return {
            n: found[t][0].read(()).clone() for n, t in model.state_dict(keep_vars=True).items()
        }


def assert_equal(got, want):
    torch.testing.assert_close(got, dict(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_tensors_are_those_of_from_pretrained(name, tmp_path):
    model = saved(name, tmp_path, "1GB" if name == "BertModel" else "4KB")
    if name == "BertModel":
        edit(tmp_path, lambda d: {k.replace("Norm.weight", "Norm.gamma"): x for k, x in d.items()})
    want = type(model).from_pretrained(tmp_path).state_dict()
    with torch.device("meta"):
        fresh = build(name)
    assert_equal(loaded(fresh, tmp_path), want)
    wrapper = nn.Sequential(OrderedDict(model=fresh))
    assert_equal(loaded(wrapper, tmp_path), {f"model.{key}": x for key, x in want.items()})
    save_file({key: x.clone() for key, x in want.items()}, tmp_path / "own")
    assert_equal(loaded(fresh, tmp_path / "own"), want)


def test_only_merged_tensors_are_read_whole_and_one_at_a_time(tmp_path):
    model = saved("MixtralForCausalLM", tmp_path, num_hidden_layers=4, intermediate_size=512)
    with saved_tensors(model, tmp_path) as found, Rise() as rise:
        for (source,) in found.values():
            source.read((slice(0, 1),))
    for name, p in model.named_parameters():
        assert isinstance(found[p][0], SavedTensor) == ("experts" not in name)
    assert rise.peak_bytes <= 2 * max(p.nbytes for p in model.parameters())


EXPERT = "model.layers.0.block_sparse_moe.experts.3.w2.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop(EXPERT), r"down_proj, made from .* \[10, 16, 12\].*\[11, 16, 12\]"),
        (lambda d: d.update({EXPERT: torch.zeros(3)}), "don't make up .*down_proj"),
        (lambda d: d.pop("model.norm.weight"), "no tensor named 'model.norm.weight'"),
        (
            lambda d: d.update(
                {EXPERT: d[EXPERT].to(torch.float8_e4m3fn), f"{EXPERT}_scale_inv": torch.ones(1)}
            ),
            "quantized",
        ),
    ],
)
def test_faulty_files_are_refused(change, message, tmp_path):
    model = saved("MixtralForCausalLM", tmp_path)
    edit(tmp_path, lambda d: (change(d), d)[1])
    with pytest.raises(ValueError, match=message), saved_tensors(model, tmp_path):
        pass


def adapted(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))


def test_a_saved_adapter_is_loaded_and_one_that_needs_the_weights_is_refused(tmp_path):
    model = saved("MixtralForCausalLM", tmp_path, "4KB")
    with pytest.raises(ValueError, match=r"no tensor named .*magnitude"):
        loaded(adapted(copy.deepcopy(model), use_dora=True), tmp_path)
    trained = adapted(model, modules_to_save=["lm_head"])
    for p in trained.parameters():
        p.data += p.requires_grad
    trained.save_pretrained(tmp_path)
    fresh = build("MixtralForCausalLM")
    with pytest.raises(ValueError, match=r"lora_A.*which the model lacks"):
        loaded(fresh, tmp_path)
    fresh = adapted(fresh, modules_to_save=["lm_head"])
    assert_equal(loaded(fresh, tmp_path), trained.state_dict())


class Weighing(nn.Module):
    """A user's module, with a forward that takes no time to plan."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return x * self.body.lm_head.weight.sum()


@on_ranks(2)
def test_ranks_get_their_shards_of_merged_experts_and_a_new_adapter(tmp_path):
    if dist.get_rank() == 0:
        saved("MixtralForCausalLM", tmp_path)
    dist.barrier()
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Weighing(adapted(build("MixtralForCausalLM")))
    want = type(model.body.base_model.model).from_pretrained(tmp_path)
    torch.manual_seed(dist.get_rank())
    pins = {"*.gate_up_proj": "S1", "*.down_proj": "S0"}
    parallel(Example(model, (torch.ones(2),)), init=tmp_path, strategy="auto", pins=pins)
    got = {name: whole(x) for name, x in model.body.base_model.model.state_dict().items()}
    new = {name.split(".")[-3]: got.pop(name) for name in list(got) if "lora" in name}
    assert 0 < new["lora_A"].abs().max() <= 0.25 and not new["lora_B"].any()
    assert_equal({name.replace(".base_layer", ""): x for name, x in got.items()}, want.state_dict())
