"""Compiles ATen graphs. The compiler and its results can be pickled, and then work in another process."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from fusile.errors import CompileError
from fusile.frontends.torch.control_flow import compile_bodies
from fusile.frontends.torch.counters import take_out_counters
from fusile.frontends.torch.large_results import chunk_large_results
from fusile.frontends.torch.recordable import Replays, plan_replays
from fusile.frontends.torch.translate.graph import INTERNAL_ERROR, stays_on_the_cpu, translate, warn_of_the_cpu
from fusile.host.program import walk
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call
from fusile.options import Options
from fusile.pipeline import Compiled, compile_fusion, relink
from fusile.torch_api.partitioning import is_tangent
from fusile.torch_api.saving.backward_passes import after_backward_pass, current_backward_pass


@dataclass(eq=False)
class GraphCompiler:
    """Compiles the ATen graphs of one function. `observe` is shown each of them, with its kind."""

    options: Options
    observe: Callable[[str, Compiled], Compiled | None] | None = None
    static: set[str] = field(default_factory=set)  # the values whose addresses seldom change
    # This is called after a pass in which a graph first ran, since its kernels are then compiled and tuned.
    after_first_run: Callable[[], None] | None = None
    unrun_forward_graphs: int = 0
    _awaited_pass: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCompiler, (self.options, None, self.static, None, self.unrun_forward_graphs)

    def note_first_run(self, kind: str) -> None:
        """Call `after_first_run` once for each pass, although a function that is cut into pieces has many graphs."""
        if kind != "backward":
            self.unrun_forward_graphs -= 1
        if self.after_first_run is None:
            return
        if kind != "backward":
            if self.unrun_forward_graphs <= 0:
                self.after_first_run()
        elif self._awaited_pass != (current := current_backward_pass()):
            self._awaited_pass = current
            after_backward_pass(self.after_first_run)

    def __call__(self, kind: str, graph: GraphModule) -> "CompiledGraph":
        """Translate a graph to a fusion, run the pipeline, and add CUDA graphs if asked to."""
        options = self.options
        fusion, hints = self._translate(kind, graph)
        fusion, counters = take_out_counters(fusion) if options.cuda_graphs else (fusion, None)
        fusion = chunk_large_results(kind, graph.graph, fusion, hints, options)
        compiled = compile_fusion(fusion, hints, options, lazy=self._is_lazy, may_take_inputs=kind == "backward")
        if self.observe is not None:
            tangents = sum(map(is_tangent, graph.graph.nodes))
            compiled = self.observe(kind, replace(compiled, tangents=tangents)) or compiled
        replays = plan_replays(kind, graph.graph, compiled, self.static, counters) if options.cuda_graphs else None
        if kind != "backward":
            self.unrun_forward_graphs += 1
        return CompiledGraph(self, kind, compiled, replays, stays_on_the_cpu(fusion))

    @property
    def _is_lazy(self) -> bool:
        return self.observe is None and not self.options.strict

    def _translate(self, kind: str, graph: GraphModule) -> tuple[Fusion, dict[Var, int]]:
        self.options.show("aten", graph.graph)
        bodies = compile_bodies(graph.graph, kind != "inference", self.options, partial(self._compile_body, kind))
        return translate(graph, self.options, bodies)

    def _compile_body(self, kind: str, body: GraphModule) -> "CompiledGraph":
        """Compile the body of a higher-order op in a graph of this kind. The observer is not shown it."""
        compiled = compile_fusion(*self._translate(kind, body), self.options, lazy=self._is_lazy)
        return CompiledGraph(self, kind, compiled, None, is_on_the_cpu=False, has_run=True)


class CompiledGraph:
    """Call it with a list of arguments, which it empties. Unless it `has_run`, it reports its first run."""

    def __init__(
        self,
        compiler: GraphCompiler,
        kind: str,
        compiled: Compiled,
        replays: Replays | None,
        is_on_the_cpu: bool,
        has_run: bool = False,
    ) -> None:
        self._compiler, self._compiled, self._replays, self._is_on_the_cpu = compiler, compiled, replays, is_on_the_cpu
        self._run = replays.wrap(compiled.run) if replays else compiled.run
        self._kind, self._has_run = kind, has_run

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._has_run:
            return self._run(arguments)
        results = self._run(arguments)
        self._has_run = True
        self._compiler.note_first_run(self._kind)
        return results

    def __getstate__(self) -> tuple[Any, ...]:
        compiled = self._compiled
        for node in walk(compiled.program.nodes):
            if isinstance(node, Call) and node.reason.startswith(INTERNAL_ERROR):
                raise CompileError(f"{node.name} met an {node.reason}")
        parts = compiled.program, compiled.runners, compiled.bundles, compiled.hints
        return self._compiler, self._kind, parts, self._replays, self._is_on_the_cpu, self._has_run

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        compiler, kind, (program, runners, bundles, hints), replays, is_on_the_cpu, has_run = state
        compiled = relink(program, runners, bundles, hints, compiler.options)
        CompiledGraph.__init__(self, compiler, kind, compiled, replays, is_on_the_cpu, has_run)
        if is_on_the_cpu:
            warn_of_the_cpu()
