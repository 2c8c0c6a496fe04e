"""A timeline with made-up clocks, so that the tests of `explain`'s times measure nothing."""

from fusile.tools.explanation import rehearsal


class SimulatedGpu:
    """A GPU that runs its queue in order, and a host that fills the queue. All times are in microseconds."""

    MARK, HOLD = 2, 3000  # These take the GPU's time.
    HOST_MARK = 8

    def __init__(self):
        self.host = self.gpu = 0

    def enqueue(self, gpu, host=0):
        self.host += host
        self.gpu = max(self.gpu, self.host) + gpu
        return self.gpu

    def mark(self):
        return self.enqueue(self.MARK, self.HOST_MARK)

    def has_reached(self, mark):
        return mark <= self.host

    def microseconds(self, start, end):
        return end - start

    def hold(self):
        self.enqueue(self.HOLD)

    def drain(self):
        self.host = max(self.host, self.gpu)

    def host_microseconds(self):
        return self.host


def simulate(monkeypatch, gpu=lambda step: 10, host=4):
    """Let rehearsals run for real, but charge each step with `gpu(step)` on the GPU and with `host` on the host."""
    timeline, end_step = SimulatedGpu(), rehearsal.Rehearsal._end_step

    def charged(self, step):
        timeline.enqueue(gpu(step), host)
        end_step(self, step)

    monkeypatch.setattr(rehearsal, "timeline_for", lambda device: timeline)
    monkeypatch.setattr(rehearsal.Rehearsal, "_end_step", charged)
    return timeline
