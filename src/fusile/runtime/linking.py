"""Makes a host program callable."""

from fusile.host.evaluator import evaluator
from fusile.host.jit import Jit
from fusile.host.program import BoxedFunction, Compiler, Program
from fusile.options import Options


def link(program: Program, kernels: Compiler, options: Options) -> BoxedFunction:
    """The JIT normally runs the program. Under `check`, the evaluator does, since it defines the program's meaning."""
    if options.check:
        return evaluator(program, kernels)
    jit = Jit(program, kernels)
    options.show("python", jit.source)
    return jit.run
