"""Prints a kernel as CUDA C++ that a person can read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from fusile.codegen.combiners import combiner_definitions
from fusile.codegen.divisors import Divisor, divisors_of
from fusile.codegen.scalars import Names, bare, condition, element, extremum, integer, scalar, with_lookups
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import TRUE, ZERO, Atom, Expr, Maximum, Minimum, Quotient, Remainder, Var, const
from fusile.ir.functions import WHERE, TypeRule
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Access,
    Accumulate,
    Assign,
    Atomic,
    AtomicAddVector,
    Barrier,
    Block,
    Break,
    Buffer,
    ClusterArrive,
    ClusterWait,
    Copy,
    Declare,
    For,
    If,
    Intrinsic,
    KeepPacked,
    Let,
    Multiply,
    Pair,
    Range,
    Receive,
    Scalar,
    Send,
    Shuffle,
    Statement,
    WaitForInputs,
    statements,
    walk,
)
from fusile.schedule.stage import BLOCK_X, CLUSTER, UNROLL, Memory, Parallel
from fusile.target import Source

_PREFIXES = {Quotient: "q", Remainder: "r", Minimum: "m", Maximum: "m"}


def print_kernel(
    kernel: Kernel,
    name: str,
    *,
    wide: bool = False,
    dependent: bool = False,
    blocks_per_sm: int = 1,
    count: int = 1,
    notes: Sequence[str] = (),
) -> Source:
    """Return the source of a kernel, with `notes` at its head as comments.

    `wide` asks for 64-bit indices. `blocks_per_sm` goes into the launch bounds, and so limits the registers. A
    `dependent` kernel may be launched before its predecessor ends. With a `count`, it is a multi-tensor kernel that
    does that many runs, each in its own range of blocks and with its own arguments.
    """
    index = "int64" if wide else "int"
    # The inputs of a dependent kernel are not restricted, or the compiler could move their loads ahead of the wait.
    groups = {
        "inputs": {b.name: _pointer(b, "const ", restricted=not dependent) for b in kernel.inputs},
        "outputs": {b.name: _pointer(b, "", restricted=True) for b in kernel.outputs},
        "sizes": {size.text: "int64" if count > 1 else index for size in kernel.sizes},
    }
    divisors = {divisor: f"d{k}" for k, divisor in enumerate(divisors_of(kernel, wide, count))}
    groups["sizes"] |= {f"{d}_{part}": index for d in divisors.values() for part in ("multiplier", "shift")}
    parameters = [f"{kind} {name}" for group in groups.values() for name, kind in group.items()]
    tiles = kernel.tiles
    if tiles:
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in tiles.maps]
    used = frozenset().union(*(s.vars for s in kernel.body))
    places = {var: _place(p, kernel) for p, var in kernel.places.items() if isinstance(var, Var) and var in used}
    head: list[str] = []
    body = [f"using Index = {index};"]
    if count > 1:
        head, unpacking = _batch(groups, count)
        parameters, body = ["const __grid_constant__ Batch batch"], body + unpacking
        places = {var: text.replace(BLOCK_X.value, "(blockIdx.x - batch.starts[run])") for var, text in places.items()}
    body += (f"const Index {var} = {text};" for var, text in places.items())
    body += (f"const Divisor {d}{{{integer(x.size, {})}, {d}_multiplier, {d}_shift}};" for x, d in divisors.items())
    # With these bounds, the compiler drops the predicates of all but the last iterations of an unrolled loop. It also
    # recomputes each address, for which a matmul has no instructions to spare.
    multiplies = bool(tiles) or any(isinstance(s, Multiply) for s in statements(kernel.body))
    if not multiplies:
        body += [f"__builtin_assume(0 <= {var} && {var} <= {var.hi});" for var in places if not var.sizes]
    if dependent and not any(isinstance(s, WaitForInputs) for s in kernel.body):
        body += _wait(kernel)
    body += _Printer(kernel, dependent).block(kernel.body, dict(divisors.items()), frozenset([*places, *kernel.sizes]))
    # Without a count of blocks, ptxas ignores setmaxnreg, and saves registers by delaying a matmul's loads.
    bounds = f"{kernel.threads}, {blocks_per_sm}" if blocks_per_sm > 1 or multiplies else kernel.threads
    lines = [
        *(f"// {_comment(note)}" for note in notes),
        '#include "fusile.cuh"',
        *([f'#include "{tiles.header}"'] if tiles else []),
        "",
        *combiner_definitions(kernel.body),
        *head,
        f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(',
        ",\n".join(f"    {parameter}" for parameter in parameters) + ") {",
        *(f"  {line}" for line in body),
        "}\n",
    ]
    inputs, outputs, sizes = (len(group) * count for group in groups.values())
    if count > 1:
        sizes += count  # Each run also has the number of its first block.
    source = Source(name, "\n".join(lines), inputs, outputs, sizes, wide, is_batch=count > 1)
    return replace(source, maps=len(tiles.maps), architecture_specific=tiles.is_hopper) if tiles else source


def _wait(kernel: Kernel) -> tuple[str, str]:
    return f"wait_for_inputs({', '.join(b.name for b in kernel.inputs)});", "release_dependents();"


def _pointer(buffer: Buffer, qualifier: str, restricted: bool) -> str:
    pointer = f"{qualifier}{C_NAMES[buffer.dtype]}*"
    return f"{pointer} __restrict__" if restricted and not buffer.is_aliased else pointer


def _batch(groups: Mapping[str, Mapping[str, str]], count: int) -> tuple[list[str], list[str]]:
    """Return the struct that holds the arguments of all runs, and the lines that unpack those of this block's run."""
    head, body = ["struct Batch {"], ["const int run = last_start(batch.starts, blockIdx.x);"]
    for group, kinds in groups.items():
        fields = " ".join(f"{kind.removesuffix(' __restrict__')} {name};" for name, kind in kinds.items())
        if kinds:
            head.append(f"  struct {{ {fields} }} {group}[{count}];")
        for name, kind in kinds.items():
            body.append(f"{'Index' if group == 'sizes' else kind} {name} = batch.{group}[run].{name};")
    return [*head, f"  int64 starts[{count}];", "};", ""], body


def _place(parallel: Parallel, kernel: Kernel) -> str:
    if parallel is CLUSTER:
        return "cluster_rank()"
    return parallel.value + (f" / {kernel.cluster}" if parallel is BLOCK_X and kernel.cluster > 1 else "")


def _comment(text: str) -> str:
    """Make a line of the user's source safe in a comment, where it must have no line break, splice or trigraph."""
    return "".join(c if " " <= c <= "~" else " " for c in text).replace("??", "? ?").rstrip("\\ ")


class _Printer:
    def __init__(self, kernel: Kernel, dependent: bool) -> None:
        self.kernel, self.dependent = kernel, dependent
        self.named = 0

    def block(self, block: Block, names: Names, bound: frozenset[Var]) -> Iterator[str]:
        """Yield the lines of a block. `bound` has the variables that are in scope.

        Each division, minimum and maximum is computed once and named, in the outermost block that knows its variables.
        """
        names = dict(names)
        atoms = _worth_naming(block)
        yield from self._name(atoms, names, bound)
        for previous, s, following in zip((None, *block), block, (*block[1:], None), strict=False):
            if isinstance(s, Assign) and _initializes(previous, s):
                yield f"{C_NAMES[s.target.dtype]} {self.assignment(s, names)}"
            elif isinstance(s, Let):
                value = integer(s.value, names) if isinstance(s.value, Expr) else scalar(s.value, names)
                yield f"const Index {s.var} = {bare(value)};"
                bound |= {s.var}
                yield from self._name(atoms, names, bound)
            elif isinstance(s, WaitForInputs):
                if self.dependent:
                    yield from _wait(self.kernel)
            elif isinstance(s, Range):
                start, stop, step = (integer(e, names) for e in (s.start, s.stop, s.step))
                yield "#pragma unroll 1"
                yield f"for (Index {s.var} = {start}; {s.var} < {stop}; {s.var} += {step}) {{"
                yield from (f"  {line}" for line in self.block(s.body, names, bound | {s.var}))
                yield "}"
            elif isinstance(s, For):
                if s.parallel is UNROLL:
                    yield "#pragma unroll"
                yield f"for (Index {s.var} = 0; {s.var} < {integer(s.extent, names)}; ++{s.var}) {{"
                yield from (f"  {line}" for line in self.block(s.body, names, bound | {s.var}))
                yield "}"
            elif isinstance(s, If):
                yield f"if ({condition(s.condition, names)}) {{"
                yield from (f"  {line}" for line in self.block(s.body, names, bound))
                if s.otherwise:
                    yield "} else {"
                    yield from (f"  {line}" for line in self.block(s.otherwise, names, bound))
                yield "}"
            elif not _initializes(s, following):
                yield self.statement(s, names)

    def _name(self, atoms: Sequence[Atom], names: dict[Atom | Divisor, str], bound: frozenset[Var]) -> Iterator[str]:
        for atom in atoms:
            if atom not in names and atom.vars <= bound:
                text = bare(integer(atom, names))
                self.named += 1
                names[atom] = f"{_PREFIXES[type(atom)]}{self.named}"
                yield f"const Index {names[atom]} = {text};"

    def assignment(self, s: Assign, names: Names) -> str:
        return _guarded(s.target.predicate, f"{element(s.target, names)} = {bare(scalar(s.value, names))};", names)

    def statement(self, s: Statement, names: Names) -> str:
        match s:
            case Declare(buffer=buffer):
                return self.declaration(buffer)
            case Assign():
                return self.assignment(s, names)
            case Multiply():
                arguments = [element(a, names) for a in s.sums] + [bare(scalar(v, names)) for v in s.values]
                dtype = s.values[0].dtype
                kind = f"<{C_NAMES[dtype]}>" if dtype.is_floating_point else ""
                return _guarded(s.predicate, f"multiply{kind}({', '.join(arguments)});", names)
            case Accumulate():
                arguments = [element(a, names) for a in s.state] + [bare(scalar(v, names)) for v in s.values]
                return _guarded(s.predicate, f"{s.combiner.cuda}::combine({', '.join(arguments)});", names)
            case Atomic():
                text = f"atomically<{s.combiner.cuda}>(&{element(s.target, names)}, {bare(scalar(s.value, names))});"
                return _guarded(s.target.predicate, text, names)
            case Shuffle():
                state = ", ".join(element(a, names) for a in s.state)
                return f"combine_lanes<{s.combiner.cuda}, {s.stride}, {s.lanes}>({state});"
            case Copy():
                return _copy(s, with_lookups(s.source, names))
            case KeepPacked():
                return f"keep_packed({s.buffer.name});"
            case Barrier():
                return "__syncthreads();"
            case Break():
                return "break;"
            case ClusterArrive():
                opened = (f"init_mbarriers({mbarrier.name}, {mbarrier.size});" for mbarrier in s.mbarriers)
                return " ".join([*opened, "cluster_arrive();"])
            case ClusterWait():
                return "cluster_wait();"
            case Send():
                value, block = bare(scalar(s.value, names, s.target.dtype)), integer(s.block, names)
                text = f"send(&{element(s.target, names)}, {value}, {block}, &{element(s.mbarrier, names)});"
                return _guarded(s.target.predicate, text, names)
            case Receive():
                return f"receive(&{element(s.mbarrier, names)}, {s.bytes}, {integer(s.phase, names)});"
            case Intrinsic():
                return f"{scalar(s, names)};"
            case Pair():
                return _pair(s, names)
        raise TypeError(f"cannot print {s}")

    def declaration(self, buffer: Buffer) -> str:
        kind = C_NAMES[buffer.dtype]
        if buffer.is_packed:
            return f"Packed<{kind}, {buffer.size}> {buffer.name};"
        if buffer.memory is Memory.SHARED:
            return f"{kind}* {buffer.name} = shared_array<{kind}>({self.kernel.shared_offsets[buffer]});"
        return f"{kind} {buffer.name};" if buffer.size == 1 else f"alignas(16) {kind} {buffer.name}[{buffer.size}];"


def _initializes(first: Statement | None, second: Statement | None) -> bool:
    """Return whether a scalar's declaration and its assignment can be printed as one line."""
    if not (isinstance(first, Declare) and isinstance(second, Assign)):
        return False
    is_scalar = first.buffer.size == 1 and first.buffer.memory is Memory.REGISTER
    return is_scalar and second.target.buffer is first.buffer and second.target.predicate is TRUE


def _worth_naming(block: Block) -> list[Atom]:
    expressions = dict.fromkeys(part for node in walk(block) for part in node.parts if isinstance(part, Expr))
    return [atom for e in expressions for atom in e.atoms() if type(atom) in _PREFIXES]


def _guarded(predicate: Expr, statement: str, names: Names) -> str:
    return statement if predicate is TRUE else f"if ({condition(predicate, names)}) {statement}"


def _pair(s: Pair, names: Names) -> str:
    dtype = s.targets[0].dtype
    types = [dtype if s.function else torch.float32] * len(s.operands)
    if s.function is WHERE:
        types[:2] = torch.bool, torch.bool
    elif s.function and s.function.rule is TypeRule.BITS:
        types = [x.dtype for x in s.operands]

    def operand(x: Scalar, wanted: torch.dtype) -> str:
        if wanted == torch.uint8 and isinstance(x, Access) and x.predicate is TRUE and x.buffer.fills_words:
            return f"Byte({x.buffer.name}, {integer(x.offset, names)})"
        return bare(scalar(x, names, wanted))

    operands = ", ".join(map(operand, s.operands, types))
    targets, kind = ", ".join(element(a, names) for a in s.targets), C_NAMES[dtype]
    return f"assign_pair<{kind}>({targets}, {s.function or 'round'}_pair<{kind}>({operands}));"


def _copy(s: Copy, names: Names) -> str:
    def address(access: Access) -> str:
        return f"&{element(access, names)}"

    arguments = [address(s.target), address(s.source)]
    begins, ends = [e for e in s.begins if e.hi > 0], [e for e in s.ends if e.lo < s.width]
    ragged = bool(begins or ends)
    if ragged or s.predicate is not TRUE:
        arguments.append(condition(s.predicate, names))
    if ragged:
        arguments += [
            extremum("maximum", begins or [ZERO], names),
            extremum("minimum", ends or [const(s.width)], names),
        ]
    function = "load" if s.target.buffer.memory is Memory.REGISTER else "store"
    if s.source.buffer.is_streamed and not ragged and s.width * s.source.dtype.itemsize == VECTOR_BYTES:
        function = "load_once"
    if isinstance(s, AtomicAddVector):
        function = "add_atomically"
    template = f"{s.width}, Index" if ragged else s.width
    return f"{function}<{template}>({', '.join(arguments)});"
