"""The sets that `benchmarks.run` knows. A new set is a file of cases and a line here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.cases import attention, drawn, epilogues, fuzzed, long_tail, matmuls, models, products, quantized, suite
from benchmarks.harness.bench import Bench
from benchmarks.harness.kernels import KernelBench
from benchmarks.harness.models import ModelBench
from benchmarks.harness.rivals import RivalBench
from benchmarks.harness.survey import SurveyBench

COMPILERS = ("inductor", "fusile")
WITH_EAGER = ("eager", *COMPILERS)


@dataclass(frozen=True)
class CaseSet:
    about: str
    bench: type[Bench]
    peers: tuple[str, ...]
    cases: Callable[[int], Iterable[Any]]  # takes a seed, which only the drawn sets use


DYNAMIC = [replace(workload, dynamic=True) for workload in suite.WORKLOADS]
QUANTIZED = [*quantized.CASES, *quantized.HELD_OUT]

SETS = {
    "suite": CaseSet("memory-bound pieces of real models", KernelBench, COMPILERS, lambda _: suite.WORKLOADS),
    "dynamic": CaseSet("the suite, compiled for dynamic sizes", KernelBench, COMPILERS, lambda _: DYNAMIC),
    "drawn": CaseSet("memory-bound pieces at sizes that a seed draws", KernelBench, COMPILERS, drawn.draw),
    "fuzzed": CaseSet("200 random functions from the fuzzer's forms", SurveyBench, WITH_EAGER, fuzzed.draw),
    "products": CaseSet("matmuls with the work around them", KernelBench, COMPILERS, lambda _: products.WORKLOADS),
    "matmuls": CaseSet("bare matmuls at shapes that a seed draws", KernelBench, ("fusile",), matmuls.draw),
    "epilogues": CaseSet("matmuls with epilogues, at drawn shapes", KernelBench, COMPILERS, epilogues.draw),
    "attention": CaseSet("attention as people write it", KernelBench, WITH_EAGER, lambda _: attention.WORKLOADS),
    "long_tail": CaseSet("work beyond dense transformers", KernelBench, WITH_EAGER, lambda _: long_tail.WORKLOADS),
    "quantized": CaseSet("narrow weights, and block quantization", RivalBench, ("fusile",), lambda _: QUANTIZED),
    "formats": CaseSet("the formats of quantized checkpoints", RivalBench, ("fusile",), lambda _: quantized.LOADED),
    "training": CaseSet("training steps of three models", ModelBench, WITH_EAGER, lambda _: models.TRAINING),
    "fleet": CaseSet("steps of eleven architectures; needs timm", ModelBench, WITH_EAGER, lambda _: models.FLEET),
}
