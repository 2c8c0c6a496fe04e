"""Makes a host program callable."""

from fusile.host.evaluator import evaluator
from fusile.host.jit import Jit
from fusile.host.program import BoxedFunction, Compiler, Program
from fusile.options import Options


def link(program: Program, kernels: Compiler, options: Options) -> BoxedFunction:
    """Return the program as a function, which is normally the JIT's.

    Under `check` it is the evaluator's, since the evaluator defines the program's meaning.
    """
    if options.check:
        return evaluator(program, kernels)
    jit = Jit(program, kernels)
    options.show("python", jit.source)
    return jit.run
