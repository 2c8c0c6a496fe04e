"""The walks of views and aliases in ATen graphs."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.aten.aliases import aliased_inputs, is_view, readers, view_base, view_chain, views_of


def traced_nodes():
    def function(x, other):
        part = x.split(4)[1].t()
        result = -part
        other.copy_(part).sum()
        return result.view(4, 4)

    graph = make_fx(function, tracing_mode="fake")(torch.randn(8, 4), torch.randn(4, 4)).graph
    return graph, {node.name: node for node in graph.nodes}


def names(nodes):
    return [node.name for node in nodes]


def test_the_forward_walk_follows_views_and_stops_at_copies():
    _, nodes = traced_nodes()
    views = {"x_1", "split", "getitem", "getitem_1", "t"}
    assert set(names(views_of(nodes["x_1"]))) == views
    assert set(names(readers(nodes["x_1"]))) == views - {"x_1"} | {"neg", "copy_"}
    assert is_view(nodes["t"]) and not is_view(nodes["neg"])


def test_the_backward_walks_find_the_base():
    graph, nodes = traced_nodes()
    assert names(view_chain(nodes["t"], {nodes["x_1"]})) == ["x_1", "split", "getitem_1", "t"]
    assert view_chain(nodes["view"], {nodes["x_1"]}) == []
    assert view_base(nodes["t"]) is nodes["x_1"] and view_base(nodes["view"]) is nodes["neg"]
    inputs = aliased_inputs(graph)
    assert [names(inputs[nodes[name]]) for name in ("t", "copy_", "view")] == [["x_1"], ["other_1"], []]
