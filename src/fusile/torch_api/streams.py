"""Streams that a traced function switches to. Dynamo only tags the nodes, and no op of the graph switches."""

import torch


def switches_streams(gm: torch.fx.GraphModule) -> bool:
    graphs = (module.graph for module in gm.modules() if isinstance(module, torch.fx.GraphModule))
    return any("stream" in node.meta.get("custom", ()) for graph in graphs for node in graph.nodes)
