"""Prints a host program as the source of one Python function, and compiles that source.

Every call of a compiled graph runs this function, so it does as little as possible. A graph with one kernel gives:

    def run(_arguments):
        [t0] = _arguments
        _arguments.clear()
        t4 = _allocate_0((1024, 128), (128, 1), _torch_float32_1)
        ...
        _kernel_4((), t0, t4)
        del t0
        return [t4]

The names with a leading underscore and a number are globals that hold Python objects, such as a kernel's runner.
"""

from collections.abc import Iterator
from typing import Any

from fusile.host.donation import taken_over
from fusile.host.program import (
    Allocate,
    Bundles,
    Compiler,
    Conform,
    Deallocate,
    ForLoop,
    GetCurrentStream,
    LaunchKernel,
    Node,
    Pooled,
    Program,
    Separate,
    SetCurrentStream,
    ShardByStream,
    Synchronize,
    TakeOver,
    View,
    Wait,
    uses,
    values_in,
    walk,
)
from fusile.host.streams import streams_of, with_stream_guard
from fusile.host.tensors import allocator, conformed, separated
from fusile.ir.expr import ZERO, Expr, Negative
from fusile.ir.ops import Call, Opaque, Tensor, Value, leaves
from fusile.torch_api.launching import assert_layout, direct, reinterpret
from fusile.torch_api.tracing import is_aten


class Jit:
    """A `Jit` holds a program's Python `source` and the compiled function `run`.

    `run` takes a list of arguments and empties it, so that each input can be freed after its last use.
    """

    def __init__(self, program: Program, compiler: Compiler, bundles: Bundles | None = None) -> None:
        self._compiler = compiler
        self._bundles = {segment: (members, run) for members, run in (bundles or {}).items() for segment in members}
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._exposed = _exposed(program)
        lines = [*self._bind(program.inputs, "_arguments"), "_arguments.clear()", *map(str, program.measures)]
        lines += [line for node in program.nodes for line in self._lines(node)]
        lines.append(f"return {self._text(list(program.outputs))}")
        self.source = "\n    ".join(["def run(_arguments):", *lines]) + "\n"
        exec(compile(self.source, "<fusile host program>", "exec"), self._globals)
        self.run = with_stream_guard(self._globals["run"], program)

    def _lines(self, node: Node) -> Iterator[str]:
        """Yield the lines of Python that execute one node."""
        text = self._text
        match node:
            case Allocate(tensor=t):
                allocate = self._global(allocator(t.device), "allocate")
                yield f"{t} = {allocate}({text(t.shape)}, {text(t.strides)}, {text(t.dtype)})"
                if node.zeroed is not False:
                    yield f"if {text(node.zeroed)}: {t}.zero_()"
            case TakeOver(tensor=t, donor=donor):
                take = self._global(taken_over, "taken_over")
                yield f"{donor} = {donor}.data"
                yield f"{t} = {take}({donor}, {text(t.shape)}, {text(t.strides)}, {node.is_exposed})"
            case Deallocate():
                yield f"del {node.value}"
            case LaunchKernel(segment=segment) if segment in self._bundles:
                members, run = self._bundles[segment]
                if segment is members[0]:
                    tensors = [t for s in members for t in s.inputs] + [t for s in members for t in s.outputs]
                    yield f"{self._global(run, 'bundle')}({', '.join(map(text, tensors))})"
            case LaunchKernel(segment=segment):
                arguments = ", ".join(map(text, (segment.sizes, *segment.inputs, *segment.outputs)))
                yield f"{self._global(self._compiler(segment), 'kernel')}({arguments})"
            case View(tensor=t, base=base) if t not in self._exposed:
                view = self._global(reinterpret, "reinterpret")
                yield f"{t} = {view}({base}, {text(t.shape)}, {text(t.strides)}, {text(node.start)})"
            case View(tensor=t, base=base):
                start = "" if node.start is ZERO else f", {base}.storage_offset() + {node.start}"
                yield f"{t} = {base}.as_strided({text(t.shape)}, {text(t.strides)}{start})"
            case Conform(tensor=t):
                shape, strides = text(t.shape), text(t.strides)
                if node.indexed:
                    yield f"if {t}.dtype is not {text(t.dtype)}: {t} = {t}.to({text(t.dtype)})"
                    yield f"try: {self._global(assert_layout, 'assert_layout')}({t}, {shape}, {strides})"
                    yield "except AssertionError:"
                else:
                    yield f"if {t} is not None and {t}.stride() != {strides}:"
                yield f"    {t} = {self._global(conformed, 'conformed')}({t}, {shape}, {strides}, {node.indexed})"
            case Separate():
                call = self._global(separated, "separated") + text((node.written, node.read))
                yield from self._bind(node.read, call)
            case Call():
                given = list(map(text, node.args))
                if node.kwargs:
                    given.append(f"**{text(dict(node.kwargs))}")
                call = f"{self._global(direct(node.target), node.name)}({', '.join(given)})"
                if node.result is None:
                    yield call
                else:
                    yield from self._bind(node.result, call)
                yield from map(str, node.measures)
            case Wait():
                yield f"{node.collective.work}()"
            case ShardByStream(chunk=c):
                yield f"{c.tensor} = {c.whole}.narrow({c.axis}, {text(c.first)}, {text(c.tensor.shape[c.axis])})"
            case ForLoop():
                yield f"for {node.index} in range({node.count}):"
                lines = [f"{length} = {text(e)}" for length, e in node.lengths]
                lines += [line for inner in node.body for line in self._lines(inner)]
                yield from (f"    {line}" for line in lines or ["pass"])
            case GetCurrentStream():
                yield f"{node.stream} = {self._global(streams_of(node.device), 'streams')}.current()"
            case SetCurrentStream(stream=named) | Synchronize(stream=named):
                streams = self._global(streams_of(node.device), "streams")
                stream = f"{streams}[{text(named.index)}]" if isinstance(named, Pooled) else named
                yield f"{streams}.{'wait' if isinstance(node, Synchronize) else 'switch'}({stream})"

    def _bind(self, pattern: Any, text: str) -> Iterator[str]:
        """Yield an assignment that unpacks `text` into `pattern`. Results that nothing uses are released at once."""
        yield f"{self._pattern(pattern)} = {text}"
        if any(leaf is None for leaf in leaves(pattern)):
            yield "del _"

    def _pattern(self, pattern: Any) -> str:
        if isinstance(pattern, tuple):
            return f"[{', '.join(map(self._pattern, pattern))}]"
        return "_" if pattern is None else str(pattern)

    def _text(self, tree: Any) -> str:
        """Return a Python expression for a value, or for a nested container of values.

        Only integers, booleans, strings and None are printed as literals. Any other object becomes a global, so that
        nothing depends on its `repr`.
        """
        if isinstance(tree, dict):
            return "{" + ", ".join(f"{self._text(key)}: {self._text(value)}" for key, value in tree.items()) + "}"
        if isinstance(tree, list):
            return f"[{', '.join(map(self._text, tree))}]"
        if isinstance(tree, tuple):
            trailing_comma = "," if len(tree) == 1 else ""
            return f"({', '.join(map(self._text, tree))}{trailing_comma})"
        if isinstance(tree, Negative):
            return f"int({tree})"  # Python's comparison gives a bool
        if isinstance(tree, Tensor | Opaque | Expr):
            return str(tree)
        if tree is None or type(tree) in (int, bool, str):
            return repr(tree)
        return self._global(tree, str(tree) if type(tree).__name__ == "dtype" else type(tree).__name__)

    def _global(self, value: object, hint: str) -> str:
        """Return the name of the global that holds `value`. `hint` makes that name readable."""
        if id(value) not in self._names:
            word = "".join(c if c.isascii() and c.isalnum() else "_" for c in hint)
            self._names[id(value)] = name = f"_{word}_{len(self._names)}"
            self._globals[name] = value
        return self._names[id(value)]


def _exposed(program: Program) -> set[Value]:
    """Return the values that may outlive their use, or be written through ATen.

    Such a view must be known to autograd, with whose version counter it detects writes to saved tensors. Any other view
    lasts only until a kernel or an ATen op has read it, and can be made in a cheaper way.
    """
    exposed = set(values_in(program.outputs))
    for node in walk(program.nodes):
        if not isinstance(node, LaunchKernel | Deallocate | ForLoop) and not _only_reads(node):
            exposed.update(uses(node))
    return exposed


def _only_reads(node: Node) -> bool:
    if not isinstance(node, Call) or node.mutates or node.aliases or "out" in node.kwargs:
        return False
    return is_aten(node.target)
