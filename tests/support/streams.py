"""A stand-in for a CUDA stream that knows what is certain to have happened before it."""


class Stream:
    """A vector clock: how far along every stream this one is known to be."""

    def __init__(self):
        self.clock = {self: 0}

    def work(self):
        self.clock[self] += 1

    def is_after(self, other):
        return self.clock.get(other, 0) == other.clock[other]

    def record_event(self):
        return dict(self.clock)

    def wait_event(self, event):
        for stream, tick in event.items():
            self.clock[stream] = max(self.clock.get(stream, 0), tick)

    def wait_stream(self, other):
        Stream.wait_event(self, other.record_event())

    def synchronize(self):
        raise AssertionError("the host waited for the device")
