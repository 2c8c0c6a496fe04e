"""Writes scripts that reproduce a fault without the user's code. They use only Fusile's public API."""

import copy
import operator
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.errors import CompileError, FusileError, VerifyError
from fusile.ir.ops import span
from fusile.options import FLAGS, Options
from fusile.torch_api import tracing
from fusile.version import VERSION

MOST_SAVED_BYTES = 256 << 20  # inputs that are larger in total are replaced by random ones

HEADING = f"# Fusile {VERSION}, PyTorch {torch.__version__}"


@contextmanager
def reported(options: Options) -> Iterator[None]:
    """Turn any exception other than Fusile's own clear errors into an internal error that names a reproducer."""
    try:
        yield
    except Exception as error:
        is_clear = isinstance(error, FusileError | Warning | MemoryError | torch.OutOfMemoryError)
        if is_clear and not isinstance(error, VerifyError):
            raise
        raise CompileError(f"internal error: {type(error).__name__}: {error}\n{options.reproduce()}") from error


def save(script: Callable[[], str], inputs: object = None) -> str:
    """Write the script and its inputs to a new private folder, and return a sentence that says where.

    This never raises, since the original fault must be reported even if the reproducer cannot be written.
    """
    try:
        text, folder = script(), Path(tempfile.mkdtemp(prefix="fusile-reproducer-"))
        if inputs is not None:
            torch.save(inputs, folder / "inputs.pt")
        (path := folder / "reproduce.py").write_text(text, encoding="utf-8")
    except Exception as error:
        return f"A reproducer could not be written: {error}"
    if inputs is None:
        return f"To see it again, run {path}"
    return f"To see it again, run {path}, beside which the inputs are saved"


def environment_text(options: Options) -> list[str]:
    """Return the lines of Python that set these options, and strict mode, through the environment."""
    flags = {f"FUSILE_{name.upper()}": str(int(name == "strict" or getattr(options, name))) for name in FLAGS}
    choices = {"FUSILE_TARGET": options.target, "FUSILE_MATMUL": options.matmul, "FUSILE_ATTENTION": options.attention}
    return ["import os", f"os.environ.update({flags | choices})"]


def tensor_text(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> str:
    """Return an expression for a random tensor of this layout. Integers are 0 or 1, so they are valid indices."""
    if dtype == torch.float4_e2m1fn_x2:
        return f"{tensor_text(shape, strides, torch.uint8, device)}.view({dtype})"
    count = span(shape, strides)
    values = f"torch.randn({count})" if dtype.is_floating_point or dtype.is_complex else f"torch.randint(2, [{count}])"
    return f"{values}.to({str(device)!r}, {dtype}).as_strided({list(shape)}, {list(strides)})"


@dataclass
class GraphReproducer:
    """Writes a reproducer for one of Dynamo's graphs, which covers both of its passes.

    It holds no tensor unless `watches` is used.
    """

    gm: GraphModule
    options: Options
    state: str  # the context managers that the graph was traced under
    latest: list[Any] | None = None

    @staticmethod
    def of(gm: GraphModule, options: Options) -> "GraphReproducer":
        state = [f"torch.set_grad_enabled({torch.is_grad_enabled()})"]
        casts = (kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind))
        state += (f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)})" for kind in casts)
        return GraphReproducer(gm, options, ", ".join(state))

    def watches(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `run` to keep a copy of its latest inputs, since a wrong result may depend on their exact values."""

        def watched(*inputs: Any) -> Any:
            tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
            is_plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided for t in tensors)
            fits = is_plain and sum(t.untyped_storage().nbytes() for t in tensors) <= MOST_SAVED_BYTES
            detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
            self.latest = copy.deepcopy(detached) if fits else None
            return run(*inputs)

        return watched

    def write(self) -> str:
        return save(self._script, self.latest)

    def _script(self) -> str:
        """Return a script that rebuilds Dynamo's graph as a module, compiles it, and runs both of its passes."""
        traced = [tracing.example_of(node) for node in self.gm.graph.find_nodes(op="placeholder")]
        tensors = {k: x for k, x in enumerate(traced) if isinstance(x, torch.Tensor)}
        lines = [
            HEADING,
            *environment_text(self.options),
            "import math",
            "import operator",
            "from pathlib import Path",
            "",
            "import torch",
        ]
        lines += ["from torch import device, inf, nan", "", "import fusile.nvfp4", *_module_text(self.gm, "Graph")]
        if self.latest is None:
            lines += ["inputs = [", *(f"    {_input_text(x)}," for x in traced), "]"]
        else:
            lines.append('inputs = torch.load(Path(__file__).with_name("inputs.pt"))')
        lines += (f"inputs[{k}] = inputs[{k}].requires_grad_().clone()" for k, t in tensors.items() if t.requires_grad)
        is_dynamic = any(isinstance(x, torch.SymInt) for x in traced)
        if is_dynamic:
            for k, t in tensors.items():
                static_axes = [axis for axis, n in enumerate(t.shape) if type(n) is int]
                lines.append(f"torch._dynamo.mark_static(inputs[{k}], {static_axes})")
        lines += [
            f"torch.use_deterministic_algorithms({torch.are_deterministic_algorithms_enabled()})",
            f"with {self.state}:",
            f'    results = torch.compile(Graph(), backend="fusile", dynamic={is_dynamic})(*inputs)',
            "tracked = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]",
            "torch.autograd.backward(tracked, [torch.randn_like(y) for y in tracked])",
        ]
        return "\n".join(lines) + "\n"


def _module_text(gm: GraphModule, name: str) -> list[str]:
    """Return the source of a module class for the graph, after those for its subgraphs. Its tensors are random."""
    classes, attributes = [], []
    for key in dict.fromkeys(str(node.target) for node in gm.graph.nodes if node.op == "get_attr"):
        if isinstance(held := operator.attrgetter(key)(gm), GraphModule):
            classes += _module_text(held, f"{name}_{key}")
            attributes.append(f"        self.{key} = {name}_{key}()")
        else:
            attributes.append(f"        self.{key} = {_input_text(held)}")
    head = ["", "", f"class {name}(torch.nn.Module):", "    def __init__(self):", "        super().__init__()"]
    code = gm.graph.python_code("self").src.strip()
    return [*classes, *head, *attributes, "", *(f"    {line}".rstrip() for line in code.splitlines()), "", ""]


def _input_text(x: Any) -> str:
    def size(n: Any) -> int:
        return (tracing.example_value(n) or 0) if isinstance(n, torch.SymInt) else n

    if isinstance(x, torch.Tensor):
        return tensor_text([*map(size, x.shape)], [*map(size, x.stride())], x.dtype, x.device)
    return repr(size(x)) if isinstance(x, torch.SymInt) else "None"
