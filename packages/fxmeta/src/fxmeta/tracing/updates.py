"""Makes a graph store the buffers and inputs that forward updates."""

from __future__ import annotations

from torch import Tensor, nn

from fxmeta.errors import CaptureError
from fxmeta.graph import location_of, node_meta, snapshot, write_back
from fxmeta.tracing.tracer import Tracer


def write_updates_back(tracer: Tracer, assigned: list[tuple[Tensor, Tensor]]) -> None:
    """Read each updated buffer or input once, and store its last value once.

    `assigned` has the buffers that forward replaced, each with its successor.
    """
    recorder, graph = tracer.recorder, tracer.recorder.graph
    updates = {node: value.node for node, value in tracer.roots.items() if value.writes}
    roots = {id(value.example): node for node, value in tracer.roots.items()}
    for old, new in assigned:
        updates[roots[id(old)]] = recorder.argument(tracer.adopt(new))
    for node, last in updates.items():
        example = node_meta(node)["example"]
        is_cast = node in tracer.stored_dtypes
        if isinstance(example, nn.Parameter) or example.requires_grad or is_cast:
            raise CaptureError(
                f"The model writes in place to {node.target}, which a graph can't reproduce, even "
                f"in a leaf.\n  at {node_meta(last).get('source')}\nTo go on, write to a clone of "
                "it, or change it outside forward (for max_norm, after the optimizer's step)."
            )
        write = recorder.emit(write_back, (node, last), {}, None)
        readers = [user for user in node.users if user is not write]
        if readers:
            earlier = recorder.emit(snapshot, (node,), {}, example)
            for reader in readers:
                reader.replace_input_with(node, earlier)
            first = min(readers)
            node_meta(earlier).update(location_of(first) | {"once": True})
            first.prepend(earlier)
        node_meta(write).update({"once": True, "module": node_meta(last).get("module", "")})
    for write in graph.find_nodes(op="call_function", target=write_back):
        # After the last snapshot of any buffer it reads or writes.
        snapshots = [u for n in write.all_input_nodes for u in n.users if u.target is snapshot]
        after_node = max([*write.all_input_nodes, *snapshots])
        if after_node.op == "call_function":
            after_node.append(write)
