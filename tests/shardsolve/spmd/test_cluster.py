import dataclasses
import json
import random
from pathlib import Path

import pytest

from fxmeta import describe_device
from shardsolve import Cluster, Link, describe_cluster
from shardsolve.spmd.cluster import CLUSTER_NAMES, COLLECTIVES

SAMPLE = Path(__file__).parents[3] / "docs/examples/cluster.toml"
TEXT = SAMPLE.read_text()
MEASURED = """base = "h100"
measured_mesh = [2]
[[measured]]
axis = 0
collective = "all_gather"
latency = "1 ms"
bandwidth = "1 GB/s"
"""
NODES_OF_4 = Cluster("c", describe_device("h100"), 4, Link(1e-3, 100e6), Link(1e-2, 10e6))


@pytest.mark.parametrize(
    ("collective", "mesh", "axis", "seconds"),
    [
        ("all_gather", (2, 4), 1, 3 * (0.001 + 2 / 100)),
        ("reduce_scatter", (2, 4), 1, 3 * (0.001 + 2 / 100)),
        ("all_reduce", (2, 4), 1, 6 * (0.001 + 2 / 100)),
        ("all_gather", (2, 4), 0, 0.01 + 4 / 10),
        ("all_gather", (2, 2, 2), 1, 0.001 + 4 / 100),
        # Four ranks of the ring share each node, and so four links lead out of it.
        ("all_gather", (8,), 0, 6 * 0.001 + 0.01 + 7 / 40),
        ("all_gather", (4, 2), 0, 2 * 0.001 + 0.01 + 6 / 20),
        ("all_to_all", (8,), 0, 0.01 + 4 / 10),
        ("all_to_all", (4,), 0, 0.001 + 6 / 100),
        ("all_reduce", (1, 8), 0, 0),
    ],
)
def test_collectives_of_8_mb(collective, mesh, axis, seconds):
    assert NODES_OF_4.seconds(collective, 8e6, mesh, axis) == pytest.approx(seconds)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_group_that_straddles_nodes_is_slow(collective):
    alone = NODES_OF_4.seconds(collective, 8e6, (3,), 0)
    assert NODES_OF_4.seconds(collective, 8e6, (4, 3), 1) > 5 * alone


def test_measured_links_serve_only_the_groups_they_were_measured_on():
    cluster = NODES_OF_4.with_measured((2, 4), {(0, "all_gather"): Link(0.25, 1e6)})
    assert cluster.seconds("all_gather", 2e6, (2, 4), 0) == 2.25
    assert cluster.seconds("all_gather", 2e6, (1, 2, 2, 2), 1) == 2.25
    for name, mesh, axis in [("all_reduce", (2, 4), 0), ("all_gather", (4, 2), 1)]:
        assert cluster.seconds(name, 2e6, mesh, axis) == NODES_OF_4.seconds(name, 2e6, mesh, axis)


def test_the_documented_file():
    cluster = describe_cluster(SAMPLE)
    assert (cluster.inside, cluster.between) == (Link(2e-6, 230e9), Link(10e-6, 12.5e9))
    assert (cluster.devices_per_node, cluster.overlap) == (4, 0.8)
    assert cluster.device == dataclasses.replace(describe_device("a100"), memory_bytes=39 * 2**30)


def test_a_base_supplies_what_is_left_out():
    cluster = Cluster.from_dict({"base": "h100", "between": {"bandwidth": "200 Gbps"}}, "h100")
    assert cluster == dataclasses.replace(describe_cluster("h100"), between=Link(10e-6, 25e9))


@pytest.mark.parametrize("name", CLUSTER_NAMES)
def test_round_trips(tmp_path, name):
    links = {(axis, c): Link(1e-5 / 3, 1e10 / 7) for axis in (0, 1) for c in COLLECTIVES}
    cluster = describe_cluster(name).with_measured((2, 4), links)
    cluster = dataclasses.replace(cluster, name='Jörg\'s "lab" \\ 🙂')
    (tmp_path / "c.toml").write_text(cluster.to_toml(), encoding="utf-16", newline="\r\n")
    copies = [describe_cluster(tmp_path / "c.toml")]
    copies.append(Cluster.from_dict(json.loads(json.dumps(cluster.to_dict()))))
    assert set(copies) == {cluster}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("devices_per", "device_per"), "did you mean 'devices_per_node'"),
        (TEXT.replace("= 4", "= 0"), "devices_per_node: .*from 1"),
        (TEXT.replace("Gb/s", "gb/s"), "between: bandwidth: .*ambiguous"),
        (TEXT.replace('"100 Gb/s"', "100"), "between: bandwidth of 100 B/s"),
        (TEXT.replace('"2 us"', "2"), "inside: latency of 2 s"),
        (TEXT.replace("a100", "a1000"), "device: base: .*'a100'"),
        (TEXT.partition("[between]")[0], "'between' is missing"),
        (MEASURED.replace("all_gather", "allgather"), "did you mean 'all_gather'"),
        (MEASURED.replace("axis = 0", "axis = 1"), "no axis 1"),
        (MEASURED.replace("measured_mesh = [2]", ""), "'measured_mesh' is missing"),
        (MEASURED.replace("[[measured]]", "[measured]"), "double brackets"),
        (MEASURED + MEASURED.partition("[2]")[2], "measured twice"),
    ],
)
def test_wrong_files_name_themselves_and_the_cause(tmp_path, text, cause):
    (tmp_path / "lab.toml").write_text(text)
    with pytest.raises(ValueError, match=f"lab.toml: .*{cause}"):
        describe_cluster(tmp_path / "lab.toml")


def test_wrong_names():
    with pytest.raises(ValueError, match="did you mean 'h200'"):
        describe_cluster("h2000")
    with pytest.raises(ValueError, match="unknown collective"):
        NODES_OF_4.seconds("broadcast", 1, (2,), 0)


def test_finer_points_of_a_link():
    finer = {"start": "1 ms", "ramp": "6 MB", "reduce_gain": 2}
    inside = {"latency": "0 s", "bandwidth": "1 GB/s", **finer}
    cluster = Cluster.from_dict({"base": "h100", "devices_per_node": 4, "inside": inside})
    assert cluster.seconds("all_gather", 8e6, (4,), 0) == pytest.approx(0.001 + 2 * 0.006)
    assert cluster.seconds("all_reduce", 8e6, (4,), 0) == pytest.approx(0.001 + 2 * 0.006)
    assert cluster.seconds("all_reduce", 12e6, (2,), 0) == pytest.approx(0.001 + 4 * 0.006)
    assert cluster.least_seconds("all_gather", 8e6, (4,), 0) == pytest.approx(0.006)


def test_the_slowest_device_is_that_of_random_draws():
    cluster, rng = describe_cluster("h100"), random.Random(0)
    for count in (1, 8, 64):
        draws = [max(rng.gauss(1, cluster.spread) for _ in range(count)) for _ in range(2000)]
        slowdown = (
            cluster.device.compute_efficiency / cluster.slowest_device((count,)).compute_efficiency
        )
        assert slowdown == pytest.approx(sum(draws) / len(draws), abs=0.002)


@pytest.mark.parametrize("key", ["context", "communicator", "host_memory", "dispatch", "ramp"])
def test_a_number_that_needs_a_unit_is_refused(key):
    table = {"inside": {key: 5}} if key == "ramp" else {"device": {"base": "h100", key: 5}}
    with pytest.raises(ValueError, match=f"{key} of 5"):
        Cluster.from_dict({"base": "h100", **table})
