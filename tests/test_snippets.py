"""The short pieces of code in the manual and the docstrings run too, on a small model."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from fxmeta.costing import estimator
from shardsolve.spmd import registry
from support.launching import launched
from support.models import BUILDERS
from support.ranks import on_ranks

ROOT = Path(__file__).parents[1]
PACKAGES = {package.__name__: package for package in (fxmeta, ckptsolve, shardsolve, shardruntime)}
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
TEXTS = {str(page.relative_to(ROOT)): page.read_text() for page in sorted(PAGES)} | {
    f"{prefix}.{name}": inspect.getdoc(getattr(package, name)) or ""
    for prefix, package in PACKAGES.items()
    for name in package.__all__
}
TEXTS |= {
    f"integrations.{path.stem}": path.read_text()
    for path in sorted(Path(shardruntime.__file__).parent.glob("integrations/*.py"))
}
SNIPPETS = {
    f"{source}-{index}": inspect.cleandoc(f"\n{code}")
    for source, text in TEXTS.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if "--8<--" not in code
}


class Small(nn.Module):
    """Has the parts that snippets name."""

    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(64, 64), nn.Linear(64, 64, bias=False)
        self.layers = nn.ModuleList(
            [nn.ModuleDict({"router": nn.Tanh(), "mlp": nn.Linear(64, 64)})]
        )

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.layers[0].mlp(self.layers[0].router(self.embed(input_ids))))
        return transformers.modeling_outputs.CausalLMOutput(logits.square().mean(), logits)


def what_a_reader_has(code):
    """The names and files that a snippet takes for granted."""
    tokens, model = torch.randint(64, (64, 4)), Small()
    names = PACKAGES | dict(torch=torch, model=model, args=(tokens,), kwargs={})
    names |= dict(batch={"input_ids": tokens}, MyKernel=nn.Embedding, ScaledProduct=object())
    if "graph," in code:
        names["graph"] = fxmeta.capture(model, (tokens,))
    if 'plan="plan.json"' in code:
        options = dict(mesh=1, cluster="cpu", output=lambda out: out.loss)
        shardruntime.plan(model, kwargs=names["batch"], **options).save("plan.json")
    if "from_config" in code:
        (llama := BUILDERS["llama"](layers=1).model).save_pretrained("path/to/safetensors/folder")
        names |= dict(config=llama.config, AutoModelForCausalLM=transformers.AutoModelForCausalLM)
    if "(trainer," in code:
        arguments = transformers.TrainingArguments(".", max_steps=1, use_cpu=True)
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        names["trainer"] = transformers.Trainer(model, arguments, train_dataset=rows)
    if "(accelerator," in code:
        from accelerate import Accelerator

        names["accelerator"] = Accelerator(cpu=True)
    return names


@pytest.mark.parametrize("source", SNIPPETS)
@on_ranks(1)
def test_a_snippet_runs(source, tmp_path):
    with pytest.MonkeyPatch.context() as patch, launched(alone=True):
        patch.chdir(tmp_path)
        patch.setattr(estimator, "_overrides", {})
        patch.setattr(registry, "_rules", registry.registered())
        exec(SNIPPETS[source], what_a_reader_has(SNIPPETS[source]))


@pytest.mark.parametrize("name", ["rotor", "pofo", "Chain"])
def test_a_solvers_example_prints_what_it_says(name):
    names, runner = vars(ckptsolve).copy(), doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(ckptsolve, name), globs=names):
        runner.run(example)
    assert runner.tries and not runner.failures
