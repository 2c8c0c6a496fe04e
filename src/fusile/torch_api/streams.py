"""Streams that a traced function switches to. Dynamo only tags the nodes, and no op of the graph switches."""

from typing import NoReturn

import torch


def switches_streams(gm: torch.fx.GraphModule) -> bool:
    graphs = (module.graph for module in gm.modules() if isinstance(module, torch.fx.GraphModule))
    return any("stream" in node.meta.get("custom", ()) for graph in graphs for node in graph.nodes)


def skip_frame(reason: str) -> NoReturn:
    """From a backend: Dynamo runs the function as it is, and compiles those that it calls."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)
