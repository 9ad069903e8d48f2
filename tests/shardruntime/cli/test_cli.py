import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from shardruntime import Plan
from shardruntime.cli.entry import main
from shardsolve import describe_cluster

SCRIPT = """
from support.models import mlp

def build():
    print("noise")
    return mlp(rows=512)
"""
BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    return f"{tmp_path}/model.py:build"


def run(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as exit:
        status = exit.code
    return status, *capsys.readouterr()


def test_plan_show_and_verify(model, tmp_path, capsys):
    path, options = tmp_path / "plan.json", ("--cluster", "cpu", "--strategy", "fsdp")
    status, out, _ = run(
        capsys, "plan", model, "--mesh", 2, *options, "--budget", "700 KiB", "-o", path, "--json"
    )
    assert status == 0 and Plan.from_dict(json.loads(out)) == Plan.load(path)
    assert run(capsys, "show", path) == (0, f"{Plan.load(path)}\n", "")
    status, out, _ = run(capsys, "verify", model, "--plan", path, "--json")
    found = json.loads(out)
    assert status == 0 and found["ok"] and found["gradient_error"] < 1e-5
    assert 0.5 * found["predicted_peak_bytes"] < found["peak_bytes"] <= 700 * 1024


def test_calibrate_writes_a_description_that_plans(model, tmp_path, capsys):
    assert run(capsys, "calibrate", "--mesh", 2, "-o", path := tmp_path / "cluster.toml")[0] == 0
    assert len(describe_cluster(path).measured) == 4
    assert run(capsys, "plan", model, "--cluster", path)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--mesh", "8y8"), 2, "such as 8 or 4x8"),
        (("--mesh", "2x2x2x2"), 2, "one to 3 axes"),
        (("--cluster", "h10"), 2, "h100"),
        (("--budget", "70G"), 2, "70G"),
        (("-o", "nowhere/plan.json"), 2, "doesn't exist"),
        (("--mesh", "2", "--budget", "1KiB"), 1, "The smallest"),
        (("--mesh", "2", "--pin", "head=S0"), 1, "matches no"),
    ],
)
def test_a_mistake_takes_one_line(model, capsys, arguments, status, message):
    found, out, err = run(capsys, "plan", model, "--cluster", "h100", *arguments)
    lines = [line for line in err.splitlines() if line != "noise"]
    assert (found, out, len(lines)) == (status, "", 1) and message in lines[0]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_the_report_in_a_browser(tmp_path, capsys):
    fixture = Path(__file__).parents[1] / "plans" / "files" / "version-1.json"
    page = tmp_path / "plan.html"
    assert run(capsys, "show", fixture, "--report", page)[0] == 0
    flags = ["--headless", "--disable-background-networking", "--enable-logging=stderr"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium won't start as root otherwise.
        flags.append("--no-sandbox")
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert shown.stdout.count("<svg") == 2 and "recompute blocks" in shown.stdout
    assert "CONSOLE" not in shown.stderr
