import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fxmeta

with torch.device("meta"):  # Nothing is allocated.
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=8)
    model = LlamaForCausalLM(config).bfloat16()
    tokens = torch.zeros(4, 4096, dtype=torch.long)

profile = fxmeta.profile(model, kwargs={"input_ids": tokens, "labels": tokens}, device="h100")
print(profile)
