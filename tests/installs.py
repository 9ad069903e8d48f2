"""Check that each package installs by itself and does its job: `hatch run installs`.

It installs from built wheels and from a git URL (so from the last commit), into a new environment
outside the checkout. That keeps torch between cases, and loses everything else.
"""

import argparse
import importlib.metadata
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDS = {
    "fxmeta": ["fxmeta"],
    "shardsolve": ["fxmeta", "shardsolve"],
    "ckptsolve": ["fxmeta", "ckptsolve"],
    "shardruntime": ["fxmeta", "shardsolve", "ckptsolve", "shardruntime"],
}
ABSENT = {
    "fxmeta": ["pulp", "numba", "transformers"],
    "shardsolve": ["ckptsolve", "numba", "transformers"],
    "ckptsolve": ["shardsolve", "pulp", "transformers"],
    "shardruntime": ["transformers"],
}
MODEL = """
import copy, torch, fxmeta
from torch import nn

def build():
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU())]
    return nn.Sequential(*layers), (torch.randn(512, 64),)

def check_training(wrap):
    model, args = build()
    losses = []
    for module in (copy.deepcopy(model), wrap(model, args)):
        optimizer = torch.optim.AdamW(module.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            loss = module(*args).square().mean()
            loss.backward()
            optimizer.step()
        losses.append(loss.detach())
    torch.testing.assert_close(*losses)
"""
JOBS = {
    "fxmeta": """
assert fxmeta.profile(*build(), device="h100").flops >= 8 * 4 * 512 * 64 * 64
""",
    "shardsolve": """
import shardsolve
sharding = shardsolve.solve(fxmeta.capture(*build()), mesh=4, cluster="h100", strategy="fsdp")
assert "S" in str(sharding) and not torch.distributed.is_initialized()
""",
    "ckptsolve": """
import ckptsolve
budget = int(0.8 * fxmeta.profile(*build()).peak_bytes)
check_training(lambda model, args: ckptsolve.fit(model, args, budget=budget))
""",
    "shardruntime": """
import shardruntime
torch.distributed.init_process_group("gloo")
check_training(lambda model, args: shardruntime.parallelize(model, args, strategy="fsdp"))
torch.distributed.destroy_process_group()
""",
}
COMMANDS = {
    "fxmeta": "fxmeta profile model.py:build --device h100",
    "shardruntime": "shardruntime plan model.py:build --mesh 2 --cluster h100",
}


class Environment:
    """A virtual environment with torch, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", with_pip=True)
        self.pip("install", f"torch=={importlib.metadata.version('torch').partition('+')[0]}")
        self.baseline = self.installed()

    def run(self, executor, *arguments):
        scripts = self.folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
        command = [str(part) for part in (scripts / executor, *arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}\nFailed: {' '.join(command)}")
        return done.stdout

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)

    def installed(self):
        lines = self.pip("list", "--format=freeze").lower().splitlines()
        return {line.partition("==")[0] for line in lines}

    def reset(self):
        self.pip("uninstall", "--yes", *(self.installed() - self.baseline))


def check(environment, package, requirements):
    environment.pip("install", *(requirements[name] for name in NEEDS[package]))
    if extra := environment.installed() & set(ABSENT[package]):
        sys.exit(f"{package} brought in {', '.join(extra)}")
    (environment.folder / "job.py").write_text(MODEL + JOBS[package])
    if package == "shardruntime":
        environment.run("torchrun", "--standalone", "--nproc-per-node=2", "job.py")
    else:
        environment.run("python", "job.py")
    if package in COMMANDS:
        environment.run(*COMMANDS[package].split())
    environment.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NEEDS, nargs="+", default=list(NEEDS))
    packages = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.py").write_text(MODEL)
        environment = Environment(folder)
        environment.pip("wheel", "--no-deps", *(ROOT / "packages" / name for name in NEEDS))
        sources = {
            "wheels": {name: next(folder.glob(f"{name}-*.whl")) for name in NEEDS},
            "git": {name: f"git+{ROOT.as_uri()}#subdirectory=packages/{name}" for name in NEEDS},
        }
        for source, requirements in sources.items():
            for package in packages:
                check(environment, package, requirements)
                print(f"{package} from {source}: ok", flush=True)


if __name__ == "__main__":
    main()
