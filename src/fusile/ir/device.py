"""What the schedulers know about a GPU."""

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16  # the widest load or store of one thread
MAX_BLOCK_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_PARAMETER_BYTES = 4096  # of one launch


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sms: int
    threads_per_sm: int
    registers_per_sm: int
    shared_per_block: int  # bytes, with the opt-in beyond 48 KiB
    max_cluster: int  # blocks; 1 where there are no clusters
    bytes_per_microsecond: int  # that a copy reads and writes in DRAM
    blocks_per_sm: int = 32

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has it. Later GPUs have other instructions in its place."""
        return self.capability == (9, 0)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= (9, 0)


A100 = Device("A100", (8, 0), 108, 2048, 65536, 163 * 1024, 1, 1_850_000)
H100 = Device("H100", (9, 0), 132, 2048, 65536, 227 * 1024, 8, 3_050_000)
B200 = Device("B200", (10, 0), 148, 2048, 65536, 227 * 1024, 8, 7_000_000)

# So small that tensors of a few thousand elements take the plans meant for huge ones.
TINY = Device("tiny", (9, 0), 2, 256, 8192, 32 * 1024, 4, 46_000)
