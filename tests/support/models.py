"""Stock models with a batch each, small by default, for tests and benchmarks to share.

Every builder is seeded, and takes `rows` (the batch size) and its architecture's sizes. Extra
keywords go to the Hugging Face config. Under `torch.device("meta")` nothing is allocated.
"""

import functools
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Example:
    """A model and its inputs; unpacks as `model, args, kwargs`."""

    model: nn.Module
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)

    def __iter__(self):
        return iter((self.model, self.args, self.kwargs))

    def loss(self, module=None):
        """Run the batch through `module`, or through the model itself."""
        output = (self.model if module is None else module)(*self.args, **self.kwargs)
        return output if isinstance(output, torch.Tensor) else output.loss


def _seeded(build):
    @functools.wraps(build)
    def seeded(*args, seed=0, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return build(*args, **kwargs)

    return seeded


def _stock(model_class, **settings):
    # Imported late: it takes seconds, which every spawned rank would pay.
    import transformers

    transformers.logging.set_verbosity_error()
    build = getattr(transformers, model_class)
    return build(build.config_class(**settings)).train()


def text_batch(rows, length, vocab, padded=True):
    """Rows of unequal lengths with ignored labels, or full rows that are their own labels."""
    tokens = torch.randint(vocab, (rows, length))
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    # After transformers' `from_pretrained`, `linspace` may ignore the default device for good.
    lengths = torch.linspace(length, max(2, length // 2), rows, device=tokens.device).long()
    is_token = torch.arange(length)[None] < lengths[:, None]
    labels = torch.where(is_token, tokens, -100)
    return {"input_ids": tokens, "attention_mask": is_token.long(), "labels": labels}


def image_batch(rows, side, classes):
    return {
        "pixel_values": torch.randn(rows, 3, side, side),
        "labels": torch.randint(classes, (rows,)),
    }


@_seeded
def gpt2(
    *, layers=2, width=32, heads=4, vocab=101, rows=4, length=16, dropout=0.0, padded=True, **config
):
    sizes = dict(n_layer=layers, n_embd=width, n_head=heads, n_positions=max(64, length))
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    model = _stock("GPT2LMHeadModel", vocab_size=vocab, **(sizes | rates | config))
    return Example(model, kwargs=text_batch(rows, length, vocab, padded))


def _decoder_sizes(layers, width, hidden, heads, kv_heads, vocab):
    return dict(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden or 3 * width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
    )


@_seeded
def llama(
    *,
    layers=2,
    width=32,
    hidden=None,
    heads=4,
    kv_heads=2,
    vocab=96,
    rows=4,
    length=16,
    padded=True,
    **config,
):
    sizes = _decoder_sizes(layers, width, hidden, heads, kv_heads, vocab)
    model = _stock("LlamaForCausalLM", **(sizes | config))
    return Example(model, kwargs=text_batch(rows, length, vocab, padded))


@_seeded
def mixtral(
    *,
    layers=2,
    width=32,
    hidden=None,
    heads=4,
    kv_heads=2,
    experts=4,
    vocab=96,
    rows=4,
    length=16,
    padded=True,
    **config,
):
    sizes = _decoder_sizes(layers, width, hidden, heads, kv_heads, vocab)
    model = _stock("MixtralForCausalLM", num_local_experts=experts, **(sizes | config))
    return Example(model, kwargs=text_batch(rows, length, vocab, padded))


@_seeded
def long_rows(kind, rows=1, length=37, layers=1, width=32, heads=4):
    """A Mistral whose `kind` has any of the words causal, window, padded and packed."""
    sizes = _decoder_sizes(layers, width, None, heads, heads // 2, 96)
    window = length // 4 if "window" in kind else None
    model = _stock("MistralForCausalLM", **sizes, sliding_window=window, use_cache=False)
    batch = text_batch(rows, length, 96, padded="padded" in kind)
    if "packed" in kind:
        batch["position_ids"] = torch.arange(length) % (length // 3 + torch.arange(rows)[:, None])
    return Example(model, kwargs=batch)


def _encoder_sizes(layers, width, heads, dropout):
    return dict(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        attention_probs_dropout_prob=dropout,
        hidden_dropout_prob=dropout,
    )


@_seeded
def bert(
    *, layers=2, width=32, heads=4, vocab=96, rows=4, length=16, dropout=0.0, padded=True, **config
):
    sizes = _encoder_sizes(layers, width, heads, dropout)
    model = _stock("BertForMaskedLM", vocab_size=vocab, **(sizes | config))
    return Example(model, kwargs=text_batch(rows, length, vocab, padded))


@_seeded
def t5(
    *, layers=2, width=32, heads=4, vocab=96, rows=4, length=16, dropout=0.0, padded=True, **config
):
    sizes = dict(num_layers=layers, d_model=width, d_ff=4 * width, d_kv=width // heads)
    sizes |= dict(num_heads=heads, dropout_rate=dropout, decoder_start_token_id=0)
    model = _stock("T5ForConditionalGeneration", vocab_size=vocab, **(sizes | config))
    return Example(model, kwargs=text_batch(rows, length, vocab, padded))


@_seeded
def vit(*, layers=2, width=32, heads=4, classes=6, rows=4, side=32, patch=8, dropout=0.0, **config):
    sizes = _encoder_sizes(layers, width, heads, dropout) | dict(image_size=side, patch_size=patch)
    model = _stock("ViTForImageClassification", num_labels=classes, **(sizes | config))
    return Example(model, kwargs=image_batch(rows, side, classes))


@_seeded
def resnet(*, depths=(1, 2), width=16, classes=6, rows=4, side=32, **config):
    """Bottleneck stages of `depths` blocks, each stage twice as wide as the one before."""
    widths = [width * 2**stage for stage in range(len(depths))]
    sizes = dict(depths=list(depths), hidden_sizes=widths, embedding_size=max(8, width // 4))
    model = _stock("ResNetForImageClassification", num_labels=classes, **(sizes | config))
    return Example(model, kwargs=image_batch(rows, side, classes))


def resnet50(*, classes=1000, rows=2, side=64, **config):
    return resnet(depths=(3, 4, 6, 3), width=256, classes=classes, rows=rows, side=side, **config)


class UNet(nn.Module):
    """Halves the image `depth` times and doubles it back, with a skip at each scale."""

    def __init__(self, width, depth):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.encoders = nn.ModuleList([self._stage(width, width) for _ in range(depth)])
        self.middle = self._stage(width, width)
        self.decoders = nn.ModuleList([self._stage(2 * width, width) for _ in range(depth)])
        self.out = nn.Conv2d(width, 3, 1)

    @staticmethod
    def _stage(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.ReLU(inplace=True))

    def forward(self, image, target):
        x, kept = self.stem(image), []
        for encoder in self.encoders:
            x = encoder(x)
            kept.append(x)
            x = F.max_pool2d(x, 2)
        x = self.middle(x)
        for decoder, skip in zip(self.decoders, reversed(kept), strict=True):
            x = decoder(torch.cat((skip, F.interpolate(x, scale_factor=2.0)), dim=1))
        return F.mse_loss(self.out(x), target)


@_seeded
def unet(*, width=8, depth=2, rows=4, side=16):
    return Example(UNet(width, depth), tuple(torch.randn(rows, 3, side, side) for _ in range(2)))


class MLP(nn.Module):
    """Blocks of linear, GELU, linear, with a squared-error loss."""

    def __init__(self, layers, width, hidden):
        super().__init__()
        self.blocks = nn.Sequential()
        for _ in range(layers):
            up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
            self.blocks.append(nn.Sequential(up, nn.GELU(), down))

    def forward(self, x, target):
        return F.mse_loss(self.blocks(x), target)


@_seeded
def mlp(*, layers=3, width=32, hidden=None, rows=8):
    model = MLP(layers, width, hidden or 2 * width)
    return Example(model, (torch.randn(rows, width), torch.randn(rows, width)))


BUILDERS = {
    build.__name__: build
    for build in (mlp, gpt2, llama, bert, t5, vit, resnet, resnet50, mixtral, unet)
}


def on_meta(name, **sizes):
    """An example in bfloat16 that takes no memory."""
    with torch.device("meta"):
        example = BUILDERS[name](**sizes)
    return Example(
        example.model.bfloat16(), tuple(x.bfloat16() for x in example.args), example.kwargs
    )


def llama_3(size, **changes):
    """The sizes of Llama 3's 8B or 70B on `meta`, with rows of 4,096 tokens."""
    layers, width, hidden, heads = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}[size]
    sizes = dict(layers=layers, width=width, hidden=hidden, heads=heads, kv_heads=8, vocab=128256)
    return on_meta("llama", **sizes | dict(length=4096, padded=False) | changes)


def only_loss(output):
    return getattr(output, "loss", output)
