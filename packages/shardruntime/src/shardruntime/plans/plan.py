"""A plan as plain data, and its file."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fxmeta.hardware import read_json, write_atomically
from shardruntime.plans.fields import VERSION, PlanFields
from shardruntime.plans.older import cluster_of_version
from shardruntime.plans.printing import plan_text
from shardruntime.plans.report import plan_page
from shardsolve import Cluster

FORMAT = "shardruntime-plan"
SETTINGS = ("budget", "strategy", "accumulate", "precision", "compile")


@dataclass(frozen=True)
class Plan(PlanFields):
    """How a model trains on a mesh: what is sharded, recomputed and offloaded. Print it.

    Attributes:
        mesh: The mesh's shape.
        batch: `"global"` or `"local"`.
        budget: The bytes that each device may use.
        peak_bytes: The predicted peak of a step on a device.
        seconds: The predicted time of a step, with the optimizer's.
        strategy: `"auto"`, or the preset that it keeps to.
        accumulate: Whether it has room for gradients during forward.
        precision: The dtype that it computes in, if not the weights' own.
        compile: Whether light ops run through `torch.compile`.
        cluster: The devices and links that the predictions are for.
        micro_batches: The number of parts that the batch runs in.
        pipeline_stages: The number of stages along the first mesh axis; 1 without a pipeline.
        offloaded: The parameters whose `"weights"`, `"gradients"` and `"optimizer state"` rest
            off the devices, under those keys.
        host_bytes: The most that a rank has off its device at once, which `host_budget` limits.
        version: The format of its file. A plan that was loaded keeps its file's.
    """

    @property
    def layouts(self) -> dict[str, str]:
        """Each parameter's stored layout, in the form that `pins=` takes."""
        return dict(self.decisions["sharding"]["stored"])

    def __str__(self) -> str:
        return plan_text(self)

    def to_html(self) -> str:
        """One self-contained page with memory by kind, the layouts, and time against budget."""
        return plan_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. The file is replaced whole or not at all."""
        write_atomically(path, json.dumps(self.to_dict(), separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan file. It holds no code, and none is run.

        Raises:
            ValueError: If it is no plan, is cut off, edited or too large, or is of a newer release.
        """
        data = read_json(path, "plan file")
        try:
            return cls.from_dict(data)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error!s:.500}") from None

    def to_dict(self) -> dict[str, Any]:
        """What the file holds."""
        content = {
            "mesh": list(self.mesh),
            "batch": self.batch,
            "peak_bytes": self.peak_bytes,
            "seconds": self.seconds,
            **{name: getattr(self, name) for name in SETTINGS},
            "cluster": cluster_of_version(self.cluster, self.version),
            "model": self.model,
            "decisions": self.decisions,
            "explanation": self.explanation,
        }
        return {
            "format": FORMAT,
            "version": self.version,
            "checksum": _checksum(content),
            **content,
        }

    @classmethod
    def from_dict(cls, data: Any) -> Plan:
        """The inverse of `to_dict`, with the checks of `load`."""
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise ValueError(f'this is not a plan: it lacks "format": "{FORMAT}"')
        version = data.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"the plan's format version is {version!r:.40}, which doesn't exist")
        if version > VERSION:
            raise ValueError(
                f"the plan has format version {version}, which is newer than this release's "
                f"{VERSION}. Upgrade shardruntime, or plan again."
            )
        content = {k: v for k, v in data.items() if k not in ("format", "version", "checksum")}
        if data.get("checksum") != _checksum(content):
            raise ValueError(
                "the plan was edited or damaged: its checksum doesn't match. Plan again; pins= "
                "and strategy= steer the result."
            )
        try:
            cluster = Cluster.from_dict(content["cluster"])
            content.update(mesh=tuple(content["mesh"]), cluster=cluster)
            return cls(**content, version=version)
        except (KeyError, TypeError) as error:
            raise ValueError(f"the plan is malformed: {error}") from None


def _checksum(content: Mapping[str, Any]) -> str:
    """Of the values alone, so that tools may indent the file, sort its keys or write 1.0 as 1."""
    try:
        values = json.loads(json.dumps(content), parse_int=float)
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    except RecursionError:
        raise ValueError("this is not a plan: it is nested too deeply") from None
