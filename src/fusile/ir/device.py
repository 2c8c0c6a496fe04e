"""The limits of CUDA, and the description of a GPU that the schedulers plan for."""

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16  # This is the widest load or store of one thread.
MAX_BLOCK_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_PARAMETER_BYTES = 4096  # The parameters of one launch must fit in this.


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sms: int
    threads_per_sm: int
    registers_per_sm: int
    shared_per_block: int  # These are bytes, with the opt-in beyond 48 KiB.
    max_cluster: int  # A cluster has at most this many blocks. It is 1 on a GPU without clusters.
    bytes_per_microsecond: int  # This is DRAM's bandwidth, counting both the reads and the writes of a copy.
    blocks_per_sm: int = 32

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @property
    def has_wgmma(self) -> bool:
        """Return whether this is Hopper. Later GPUs have other instructions in the place of wgmma."""
        return self.capability == (9, 0)

    @property
    def has_vector_atomics(self) -> bool:
        """Return whether one instruction can add a whole vector of fp32, fp16 or bf16 to global memory."""
        return self.capability >= (9, 0)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= (9, 0)


A100 = Device("A100", (8, 0), 108, 2048, 65536, 163 * 1024, 1, 1_850_000)
H100 = Device("H100", (9, 0), 132, 2048, 65536, 227 * 1024, 8, 3_050_000)
B200 = Device("B200", (10, 0), 148, 2048, 65536, 227 * 1024, 8, 7_000_000)

# This device is for tests. It is so small that tensors of a few thousand elements take the plans meant for huge ones.
TINY = Device("tiny", (9, 0), 2, 256, 8192, 32 * 1024, 4, 46_000)
