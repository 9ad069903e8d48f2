import codecs
import json
import random
from pathlib import Path

import pytest
import torch

from fxmeta import Device, describe_device
from fxmeta.hardware.devices import DEVICE_NAMES
from fxmeta.hardware.machine import free_bytes

MIB = 2**20
SAMPLE = Path(__file__).parents[3] / "docs/examples/device.toml"
TEXT = SAMPLE.read_text()


def test_the_documented_file():
    device = describe_device(SAMPLE)
    assert (device.name, device.kind, device.memory_bytes) == ("L40S", "cuda", 44 * 2**30)
    assert device.bandwidth == 864e9
    assert device.flop_rate(torch.bfloat16) == 362e12
    assert device.flop_rate(torch.int64) == 91.6e12


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        b"format = 1\n" + TEXT.encode(),
        TEXT.replace(" = ", " =\xa0").encode(),
        b'headroom = "0.03"\n' + TEXT.encode(),
    ],
    ids=["bom", "notepad", "utf-16-no-bom", "cr", "format", "no-break-space", "quoted-number"],
)
def test_files_as_editors_save_them(tmp_path, raw):
    (tmp_path / "card").write_bytes(raw)
    assert describe_device(str(tmp_path / "card")) == describe_device(SAMPLE)


def test_comments_and_text_do_not_count_towards_the_limits(tmp_path):
    name = "a.b, [c] = " * 1000 + "d"
    (tmp_path / "card").write_text(f"# {name}'\n" + TEXT.replace('"L40S"', f'"""{name}"""'))
    assert describe_device(tmp_path / "card").name == name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("bandwidth", "bandwith"), "did you mean 'bandwidth'"),
        (TEXT.replace("bfloat16", "bflaot16"), "flops: .* did you mean 'bfloat16'"),
        (TEXT.replace('"44 GiB"', "44"), "give a unit"),
        (TEXT.replace('"44 GiB"', "44 GiB"), "line 2.*quotes"),
        (TEXT.replace("44 GiB", "44G"), "memory: .*ambiguous"),
        (TEXT.replace("memory", "# memory"), "'memory' is missing"),
        (TEXT.replace("float32", "float64"), "float32"),
        ("format = 2\nfuture = 1", "newer"),
        ("base = 'h10'", "did you mean 'h100'"),
        ("base = 'h100'\nheadroom = 3", "from 0 to 1"),
        ("base = 'h100'\nlaunch = 4", "too long"),
        ("name = 'é'", "line 1 is not UTF-8"),
        ("# nothing", "describes nothing"),
        pytest.param("#" * (MIB + 1), "at most", id="huge"),
        pytest.param("a." * 10**4 + "a = 1", "at most 1,000 keys", id="dotted key"),
        pytest.param("[" + "'#' . " * 10**4 + "a]", "at most 1,000 keys", id="quoted parts"),
        pytest.param(
            "base='h100'\nname" + " . a" * 995 + "=1", "nested too deeply", id="deep table"
        ),
        pytest.param("name = " + "[ " * 990, "nested too deeply", id="deep array"),
        pytest.param("memory = " + "1" * 10**6, "at most 200", id="long number"),
        pytest.param("name = " + '"\\' * 10**5, "not valid TOML", id="unclosed"),
    ],
)
def test_wrong_files_name_themselves_and_the_cause(tmp_path, text, cause):
    (tmp_path / "card.toml").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=f"card.toml: .*{cause}"):
        describe_device(tmp_path / "card.toml")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("rtx409", "did you mean 'rtx4090'"),
        ("tpu-v5e", "choose from a100"),
        ("nowhere.toml", "No such file"),
        ("cuda:99", "of this machine"),
        (torch.device("meta"), "name a description"),
    ],
)
def test_unknown_devices(source, cause):
    with pytest.raises(ValueError, match=cause):
        describe_device(source)


@pytest.mark.parametrize("name", DEVICE_NAMES)
def test_round_trips(tmp_path, name):
    device = describe_device(name.upper())
    (tmp_path / "d.toml").write_text(device.to_toml())
    copies = [describe_device(tmp_path / "d.toml")]
    copies.append(Device.from_dict(json.loads(json.dumps(device.to_dict()))))
    assert set(copies) == {device}


def test_a_base_supplies_what_is_left_out():
    device = Device.from_dict({"base": "a100", "flops": {"float32": "156 TFLOP/s"}})
    assert (device.flop_rate(torch.float32), device.flop_rate(torch.float16)) == (156e12, 312e12)
    assert (device.name, device.bandwidth) == ("a100", 2039e9)


def test_a_kernel_takes_the_slower_of_arithmetic_and_traffic():
    device = Device("d", "cuda", 2**30, 1e9, (("float32", 1e12),), 1e-3, 0.5, 0.25)
    assert device.seconds(1e12, 1e6, torch.float32) == pytest.approx(2.001)
    assert device.seconds(1e12, 1e9, torch.float32) == pytest.approx(4.001)


ROUNDINGS = {0: 0, 1: 512, 513: 1024, 3 * MIB: 3 * MIB, 11 * MIB + 1: 12 * MIB}
ROUNDINGS[20 * MIB + 1] = 20 * MIB + 512


def test_allocator_rounding():
    assert {n: describe_device("h100").allocated(n) for n in ROUNDINGS} == ROUNDINGS
    assert all(describe_device("cpu").allocated(n) == n for n in ROUNDINGS)


@pytest.mark.parametrize("name", ["h100", "cpu"])
def test_budget_for_is_the_least_budget_that_leaves_the_peak(name):
    device, rng = describe_device(name), random.Random(0)
    for peak in (rng.randrange(1, 2**37) for _ in range(300)):
        budget = device.budget_for(peak)
        assert budget - device.reserve_bytes(budget) >= peak
        assert budget - 1 - device.reserve_bytes(budget - 1) < peak


def test_this_machine():
    cpu = torch.device("cpu")
    assert 0 < free_bytes(cpu) <= describe_device(cpu).memory_bytes
    assert describe_device(cpu).reserve_bytes(2**30) == 0


@pytest.mark.cuda
def test_a_real_card_is_described_with_its_memory():
    cuda = torch.device("cuda")
    device = describe_device(cuda)
    assert 0 < free_bytes(cuda) <= device.memory_bytes
    for nbytes in (1, 513, 3 * MIB):
        before = torch.cuda.memory_allocated()
        block = torch.empty(nbytes, dtype=torch.uint8, device=cuda)
        taken = torch.cuda.memory_allocated() - before
        # A large block that is reused keeps up to 1 MiB that was too little to split off.
        assert 0 <= taken - device.allocated(nbytes) <= (MIB if nbytes > MIB else 0)
        del block
