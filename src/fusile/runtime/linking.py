"""Makes a host program callable."""

from fusile.host.evaluator import evaluator
from fusile.host.jit import Jit
from fusile.host.program import BoxedFunction, Bundles, Compiler, Program
from fusile.options import Options


def link(program: Program, kernels: Compiler, options: Options, bundles: Bundles | None = None) -> BoxedFunction:
    """Return the program as a function, which is normally the JIT's.

    Under `check` it is the evaluator's, since the evaluator defines the program's meaning. That launches the
    members of a bundle one by one.
    """
    if options.check:
        return evaluator(program, kernels)
    jit = Jit(program, kernels, bundles)
    options.show("python", jit.source)
    return jit.run
