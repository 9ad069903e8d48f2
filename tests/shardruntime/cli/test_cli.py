import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardruntime import Plan, plan
from shardruntime.cli.entry import main
from shardruntime.cli.sizing import survey
from shardruntime.planner import Sizing, planning
from shardsolve import describe_cluster
from shardsolve.search import search
from support.models import mlp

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


def test_size_gives_what_plan_gives_for_each_kind_and_count(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(planning, "registered", dict)  # Other tests' rules turn the cache off.
    options = ("--cluster", "a100,h100", "--devices", "2,1", "--strategy", "fsdp")
    status, out, _ = run(capsys, "size", model, *options, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0 and all(row["fits"] for row in rows)
    assert [(row["cluster"], row["devices"]) for row in rows] == [
        ("a100", 1), ("a100", 2), ("h100", 1), ("h100", 2),
    ]  # fmt: skip
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXMETA_CACHE", str(tmp_path / "empty"))
        made = plan(*mlp(rows=512), mesh=2, cluster="h100", strategy="fsdp")
    assert (rows[3]["seconds"], rows[3]["peak_bytes"]) == (made.seconds, made.peak_bytes)
    assert rows[3]["per_second"] == 512 / made.seconds and str(made).startswith(rows[3]["plan"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "solve_ilp", None)  # A row's plan is in the cache.
        assert run(capsys, "plan", model, "--cluster", "h100", "--mesh", 2, *options[4:])[0] == 0
        table = run(capsys, "size", model, *options)[1]
    assert re.search(r"^2 x h100 .* yes .* FSDP, nothing recomputed$", table, re.MULTILINE)
    assert "samples/s" in table and "predictions" in table


def test_size_says_what_a_count_would_need(model, capsys):
    def row(budget, *more):
        options = ("--cluster", "cpu", "--devices", 1, "--solver", "rotor", "--json", *more)
        return json.loads(run(capsys, "size", model, *options, "--budget", budget)[1])["rows"][0]

    # AdamW keeps two numbers for each weight, beside it and its gradient.
    hopeless, stored = row("1KiB"), 4 * sum(p.nbytes for p in mlp().model.parameters())
    assert not hopeless["fits"] and hopeless["is_lower_bound"]
    assert hopeless["needed_bytes"] == pytest.approx(stored, rel=0.01)
    short = row(hopeless["needed_bytes"])
    assert not short["fits"] and not short["is_lower_bound"] and short.keys() == hopeless.keys()
    assert row(short["needed_bytes"])["fits"]
    assert row(short["needed_bytes"] - 4096, "--offload", "all")["fits"]
    options = ("--cluster", "cpu", "--devices", 1, "--budget", "1KiB")
    assert "Nothing is predicted to fit" in run(capsys, "size", model, *options)[1]


@pytest.mark.parametrize(
    ("need", "last"),
    [(lambda n: 800 // n, 16), (lambda n: 6000 // n, 64), (lambda n: 500 + 800 // n, 16)],
)
def test_size_doubles_the_count_while_that_may_help_and_shows_progress(need, last, monkeypatch):
    def on(cluster, devices):
        if need(devices) <= 100:
            return Sizing(cluster, devices, 100, plan="any")
        return Sizing(cluster, devices, 100, needed_bytes=need(devices))

    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    found = survey(SimpleNamespace(on=on), [describe_cluster("h100")], None)
    assert [sizing.devices for sizing in found] == [2**n for n in range(last.bit_length())]
    assert "0/5" in terminal.getvalue() and f"{last} x h100" in terminal.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--cluster", "a100,h10"), "h100"),
        (("--cluster", "a100,"), "as in a100,h100"),
        (("--cluster", "a100", "--devices", "1-8"), "1,2,4,8"),
        (("--cluster", "a100", "--devices", "0,2"), "devices"),
        ((), "--cluster"),
    ],
)
def test_a_mistake_in_size_takes_one_line(model, capsys, arguments, message):
    status, out, err = run(capsys, "size", model, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_the_report_in_a_browser(tmp_path, capsys):
    fixture = Path(__file__).parents[1] / "plans" / "files" / "version-3.json"
    page = tmp_path / "plan.html"
    assert run(capsys, "show", fixture, "--report", page)[0] == 0
    flags = ["--headless", "--disable-background-networking", "--enable-logging=stderr"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium won't start as root otherwise.
        flags.append("--no-sandbox")
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert shown.stdout.count("<svg") == 2 and "recompute blocks" in shown.stdout
    assert "<title>recomputed: up to" in shown.stdout and "<h1>FSDP over 2" in shown.stdout
    assert "CONSOLE" not in shown.stderr
