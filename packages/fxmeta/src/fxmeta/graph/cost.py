"""What one node costs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


@dataclass(frozen=True)
class Allocation:
    """Where a tensor's bytes come from.

    Attributes:
        nbytes: The size of its storage if that is new, else 0.
        shares: The index of the tensor whose storage it shares, if any.
    """

    nbytes: int = 0
    shares: int | None = None


@dataclass(frozen=True)
class Cost:
    """Work, time and memory of one node, kept in `node.meta["cost"]`.

    Inputs are numbered as `tensor_inputs(node)` lists them, and outputs as `tensor_specs(node)`
    does. Each peak is the rise over what is resident when that pass starts, so it includes the
    pass's results as well as its scratch and kernel workspace.

    Attributes:
        forward_flops: Floating-point operations in forward; a multiply-add is two.
        backward_flops: The same for backward.
        forward_seconds: Time of forward.
        backward_seconds: Time of backward.
        outputs: One entry per output; `shares` names an input.
        saved_inputs: Inputs whose storage autograd keeps for backward.
        saved_outputs: Outputs whose storage autograd keeps.
        saved_bytes: What else it keeps: masks, indices, statistics, copies.
        gradients: One entry per input, `None` where no gradient flows; `shares` names the output
            whose incoming gradient is handed on.
        forward_peak: The peak of a forward that records for backward.
        no_grad_peak: The peak of a forward that doesn't.
        backward_peak: The peak of backward.
        retained_inputs: Inputs that it keeps without saving them, as a custom function does with
            `ctx.x = x`. They can't be dropped or offloaded, and live as long as autograd's graph.
        retained_outputs: Outputs that it keeps in that way.
        retained_bytes: What else it keeps in that way.
        forward_host_seconds: The host's time to launch forward on a GPU, which runs meanwhile.
        backward_host_seconds: The same for backward.
    """

    forward_flops: int = 0
    backward_flops: int = 0
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    outputs: tuple[Allocation, ...] = ()
    saved_inputs: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    saved_bytes: int = 0
    gradients: tuple[Allocation | None, ...] = ()
    forward_peak: int = 0
    no_grad_peak: int = 0
    backward_peak: int = 0
    retained_inputs: tuple[int, ...] = ()
    retained_outputs: tuple[int, ...] = ()
    retained_bytes: int = 0
    forward_host_seconds: float = 0.0
    backward_host_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        """Time of forward and backward."""
        return self.forward_seconds + self.backward_seconds

    @property
    def flops(self) -> int:
        """Floating-point operations in forward and backward."""
        return self.forward_flops + self.backward_flops

    @cached_property
    def output_bytes(self) -> int:
        """New storage that the outputs take."""
        return sum(output.nbytes for output in self.outputs)

    @property
    def gradient_bytes(self) -> int:
        """New storage that the inputs' gradients take."""
        return sum(gradient.nbytes for gradient in self.gradients if gradient)

    @cached_property
    def forward_scratch(self) -> int:
        """What forward allocates and frees again."""
        lasting = self.output_bytes + self.saved_bytes + self.retained_bytes
        return max(0, self.forward_peak - lasting)

    @property
    def backward_scratch(self) -> int:
        """What backward allocates and frees again."""
        return max(0, self.backward_peak - self.gradient_bytes)


class Message(NamedTuple):
    """One collective; `nbytes` is the larger of a rank's input and output."""

    collective: str
    nbytes: int
    axis: int
