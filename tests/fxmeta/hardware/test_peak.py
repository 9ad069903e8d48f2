import threading

import pytest
import torch

from fxmeta import measure_peak
from fxmeta.hardware.peak import Rise

KIB = 1024


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def block(kib, device="cpu"):
    return torch.empty(kib * KIB, dtype=torch.uint8, device=device)


def test_peak_and_net(device):
    with Rise(device) as rise:
        kept = [block(3, device)]
        block(8, device)
        kept.append(block(1, device)[:10])
    assert (rise.peak_bytes, rise.net_bytes) == (11 * KIB, 4 * KIB)


def test_blocks_nest(device):
    with Rise(device) as outer:
        kept = [block(1, device)]
        block(16, device)
        with Rise(device) as inner:
            kept.append(block(2, device))
    assert (inner.peak_bytes, inner.net_bytes) == (2 * KIB, 2 * KIB)
    assert (outer.peak_bytes, outer.net_bytes) == (17 * KIB, 3 * KIB)


def test_older_blocks_earn_no_credit_and_no_warning(capfd):
    unseen = [block(1) for _ in range(1100)]
    with Rise():
        seen = block(64)
    with Rise() as rise:
        del unseen, seen
        block(2)
    assert (rise.peak_bytes, rise.net_bytes) == (2 * KIB, 0)
    assert capfd.readouterr().err == ""


def test_frees_on_other_threads_count():
    with Rise() as rise:
        for _ in range(3):
            held = [block(8)]
            worker = threading.Thread(target=held.clear)
            worker.start()
            worker.join()
    assert (rise.peak_bytes, rise.net_bytes) == (8 * KIB, 0)


def test_kernel_workspace_counts():
    image, weight = torch.randn(4, 16, 32, 32), torch.randn(16, 16, 3, 3)
    with Rise() as rise:
        output = torch.conv2d(image, weight)
    assert rise.net_bytes == output.nbytes
    assert rise.peak_bytes > 1.5 * output.nbytes


def test_an_error_leaves_the_profiler_free():
    with pytest.raises(KeyError), Rise():
        raise KeyError
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="profiler is running"):
        measure_peak(lambda: None, "cpu")
    with Rise() as rise:
        block(1)
    assert rise.peak_bytes == KIB


def test_a_step_peaks_at_its_weights_state_and_gradients(device):
    idle = measure_peak(lambda: None, device)
    weight = torch.nn.Parameter(torch.ones(128 * KIB, device=device))
    optimizer = torch.optim.SGD([weight], momentum=0.9, foreach=False)

    def step():
        # This frees a gradient that was resident when the step began.
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    assert measure_peak(step, device) - idle == pytest.approx(3 * weight.nbytes, abs=4 * KIB)
