import pytest
from support import Sketch, check_schedule

from fusile.errors import ScheduleError
from fusile.ir.expr import const
from fusile.schedule.domain import IterDomain, Pad, Split, transform
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.primitives import Schedule

M, N = 6, 10


def broadcast_sum():
    """u = broadcast(a) + b, with the stages of a, of its broadcast and of u."""
    b = Sketch()
    a = b.apply("neg", b.input(N))
    t = b.unsqueeze(a, [0])
    u = b.apply("add", t, b.input(M, N))
    fusion = b.fusion(u)
    s = Schedule(fusion)
    return fusion, s, s[a], s[t], s[u]


def test_each_graph_maps_what_the_one_before_it_does_and_more():
    _, s, a, t, u = broadcast_sum()
    u.merge(*u.root)
    s.propagate(u)
    model = IdModel(s)
    graphs = model.exact, model.almost_exact, model.broadcast, model.permissive

    def mapped(x, y):
        return [graph.same(x, y) for graph in graphs]

    assert mapped(a.root[0], u.root[1]) == [True, True, True, True]
    assert mapped(t.loop[0], t.root[1]) == [False, True, False, True]
    assert mapped(t.root[0], u.root[0]) == [False, False, True, True]
    assert mapped(t.loop[0], u.loop[0]) == [False, False, True, True]
    assert mapped(a.root[0], u.loop[0]) == [False, False, False, True]
    assert mapped(*u.root) == [False, False, False, False]


def test_only_equal_transforms_give_mapped_axes():
    _, s, a, t, u = broadcast_sum()
    ours, alike, unlike = a.split(a.root[0], 4), t.split(t.root[1], 4), u.split(u.root[1], 4, outer=True)
    exact = IdModel(s).exact
    assert all(map(exact.same, ours, alike))
    assert not any(exact.same(x, y) for x in ours for y in unlike)


def test_a_loop_is_promoted_to_the_axis_that_covers_all_others():
    fusion, s, a, t, u = broadcast_sum()
    u.merge(*u.root)
    s.propagate(u)
    assert not IdModel(s).loop.same(a.loop[0], u.loop[0])
    s.inline_most()
    model = IdModel(s)
    assert model.loop.same(a.loop[0], t.loop[0]) and model.loop.same(a.loop[0], u.loop[0])
    assert model.iel.same(a.root[0], u.root[1]) and not model.iel.same(a.loop[0], u.loop[0])
    assert model.promoted(a.loop[0]).extent is const(M * N)
    check_schedule(s, fusion)


def test_a_loop_that_merges_two_parts_of_a_broadcast_is_promoted_to_cover_both():
    fusion, s, a, _, u = broadcast_sum()
    outer, inner = u.split(u.root[0], 2)
    u.merge(outer, u.root[1], inner)
    s.propagate(u)
    s.inline_most()
    assert IdModel(s).promoted(a.loop[0]).extent is const(M * N)
    check_schedule(s, fusion)


def partly_inlined(allocate):
    fusion, s, a, t, u = broadcast_sum()
    u.split(u.merge(*u.root), 4)
    s.propagate(u)
    allocate(t, u)
    s.inline_at({a: 1, t: 1})
    return fusion, s, IdModel(s)


def test_a_private_loop_comes_from_the_split_of_the_promoted_axis():
    fusion, s, model = partly_inlined(lambda t, u: None)
    a, _, u = s
    assert [axis.extent.value for axis in a.loop] == [3, 4]
    assert all(model.exact.same(model.promoted(ours), theirs) for ours, theirs in zip(a.loop, u.loop, strict=True))
    assert not model.loop.same(a.loop[1], u.loop[1])
    check_schedule(s, fusion)


def test_an_allocation_domain_changes_no_loop_group_and_no_promotion():
    extra = []

    def allocate(*stages):
        for stage in stages:
            (padded,) = transform(Pad(const(16)), stage.logical[1]).outputs
            tiles = transform(Split(const(4)), padded).outputs
            unconnected = IterDomain("room", const(3))
            stage.allocation = (tiles[0], stage.logical[0], unconnected, tiles[1])
            extra.extend([padded, *tiles, unconnected])

    def loops(s, model):
        names = {axis: f"{stage}.{axis}" for stage in s for axis in stage.axes()}
        groups = [
            sorted(sorted(names[a] for a in group) for group in g.groups().values()) for g in (model.loop, model.iel)
        ]
        return groups, {names[axis]: str(model.promoted(axis)) for stage in s for axis in stage.loop}

    (_, *plain), (_, *allocated) = partly_inlined(lambda t, u: None), partly_inlined(allocate)
    assert loops(*allocated) == loops(*plain)
    model = allocated[1]
    exact, loop, iel = (set().union(*g.groups().values()) for g in (model.exact, model.loop, model.iel))
    assert all(axis in exact and axis not in loop and axis not in iel for axis in extra)


def test_two_axes_of_one_tensor_may_not_map_to_each_other():
    b = Sketch()
    x = b.apply("neg", b.input(4, 4))
    with pytest.raises(ScheduleError, match="map to each other"):
        Schedule(b.fusion(b.apply("add", x, b.permute(x, [1, 0])))).inline_most()
