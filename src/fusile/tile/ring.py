"""The mbarriers through which the producer and the consumers of a kernel wait for each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fusile.ir.device import WARP
from fusile.ir.expr import TRUE, Expr, const, less
from fusile.tile.builder import MBARRIER_BYTES, Count, Tiles


@dataclass(frozen=True)
class Slot:
    address: Expr
    full: Expr  # This is the address of the mbarrier that counts the slot's bytes.


class Ring:
    """`stages` slots of shared memory, which the producer fills and the consumers empty in one order.

    Each role counts the uses of the ring for itself. Use number u takes slot u % stages on lap u // stages, and the
    parity of the lap is the phase to wait for. With four stages, use 6 is slot 2 on lap 1. Its consumer waits for the
    second phase of that slot's "full" mbarrier, and its producer for the first phase of the "empty" one, which ended
    when use 2 was released.

    If wgmmas read the slots, one lane releases a slot for its warp. It does so in every block of the cluster, since any
    of their producers may multicast into it. If the lanes read the slots themselves, as with `ldmatrix`, each releases
    its own reads. One arrival after `__syncwarp` would be right too, but NVIDIA's racecheck reports it as a race.
    """

    def __init__(self, t: Tiles, stages: int, stage_bytes: int, *, feeds_wgmma: bool, alignment: int = 1024) -> None:
        assert feeds_wgmma or t.cluster == 1
        self.t, self.stages, self.stage_bytes, self._feeds_wgmma = t, stages, stage_bytes, feeds_wgmma
        self._slots = t.shared(stages * stage_bytes, alignment)

    def add_barriers(self, filling_arrivals: int, consuming_warps: int) -> None:
        """This is apart from the constructor so that all tiles can come first in memory, with no gaps to align them."""
        self._full = self.t.mbarriers(self.stages, filling_arrivals)
        self._empty = self.t.mbarriers(self.stages, consuming_warps * (self.t.cluster if self._feeds_wgmma else WARP))

    @contextmanager
    def uses(self, count: Count, steps: Expr) -> Iterator[Expr]:
        """Give the number of the first of `steps` uses, and count them all once the block has ended."""
        first = count.read("first_use")
        yield first
        count.set(first + steps)

    def wait_until_empty(self, use: Expr) -> Slot:
        """A wait for the phase before the first passes at once, so the first lap waits for nothing."""
        return self._wait(self._empty, use, (use // self.stages + 1) % 2)

    def wait_until_full(self, use: Expr) -> Slot:
        return self._wait(self._full, use, use // self.stages % 2)

    def address(self, use: Expr) -> Expr:
        """Return the slot of a use that has been waited for."""
        return self._slots + use % self.stages * self.stage_bytes

    def full(self, use: Expr) -> Expr:
        """Return the mbarrier at which a use is announced to the consumers."""
        return self._full + use % self.stages * MBARRIER_BYTES

    def release(self, use: Expr) -> None:
        """Every lane of a warp calls this, once its reads of the slot and the warp's wgmmas on it have finished."""
        t, barrier = self.t, self._empty + use % self.stages * MBARRIER_BYTES
        with t.when(less(t.lane, t.cluster) if self._feeds_wgmma else TRUE):
            if t.cluster > 1:
                t.call("mbarrier_arrive_at", barrier, t.lane)
            else:
                t.call("mbarrier_arrive", barrier)

    def drain(self, count: Count) -> None:
        """Keep the producer's block alive until no consumer of the cluster will touch its mbarriers again."""
        with self.uses(count, const(self.stages)) as first, self.t.loop("slot", const(self.stages)) as k:
            self.wait_until_empty(first + k)

    def _wait(self, barriers: Expr, use: Expr, parity: Expr) -> Slot:
        slot = self.t.let("slot", use % self.stages, self.stages)
        self.t.call("mbarrier_wait", barriers + slot * MBARRIER_BYTES, parity)
        return Slot(self._slots + slot * self.stage_bytes, self._full + slot * MBARRIER_BYTES)


class Turns:
    """Ping-pong: two consumers take the tiles in turn, and one's main loop starts when the other's has ended.

    That keeps the tensor cores busy during each epilogue. It also keeps a consumer from running a whole lap ahead in
    the ring, where a parity could no longer tell one phase from another.
    """

    def __init__(self, t: Tiles) -> None:
        self.t, self._barriers = t, t.mbarriers(2, arrivals=4)

    def wait(self, tile: Expr) -> None:
        """`tile` counts the block's tiles. Tile 0 waits for nothing, and tile n for the main loop of tile n - 1."""
        self.t.call("mbarrier_wait", self._barriers + tile % 2 * MBARRIER_BYTES, ((tile + 1) // 2 + 1) % 2)

    def hand_over(self, tile: Expr) -> None:
        self.t.call("warp_sync")  # After an empty main loop, some lanes might not have seen their own turn yet.
        with self.t.when(less(self.t.lane, 1)):
            self.t.call("mbarrier_arrive", self._barriers + (tile + 1) % 2 * MBARRIER_BYTES)
