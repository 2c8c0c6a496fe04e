import pytest
from support import Sketch, check_schedule

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.combiners import SUM
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import UNROLL, VECTOR


def cloned_loop_case():
    b = Sketch()
    t0, t1 = b.input(5), b.input(5, 7)
    t2 = b.unsqueeze(t0, [1])
    t3 = b.apply("add", t1, t2)
    t4 = b.apply("add", t3, constant(1, t3.dtype))
    fusion = b.fusion(t4)
    s = Schedule(fusion)
    s.loop_like(s[t2], s[t4])
    return fusion, s, s[t2], s[t3]


def test_a_clone_registered_against_a_later_tensor_lines_up_with_the_consumer(monkeypatch):
    fusion, s, t2, t3 = cloned_loop_case()
    built, build = [], IdModel.__init__
    monkeypatch.setattr(IdModel, "__init__", lambda *args: built.append(build(*args)))
    s.inline_most()
    assert (t2.position, t3.max_producer_position, len(built)) == (2, 2, 1)
    check_schedule(s, fusion)


def test_without_the_registered_mapping_the_clone_lines_up_with_nothing():
    _, s, t2, t3 = cloned_loop_case()
    s.registered.clear()
    s.inline_most()
    assert (t2.position, t3.max_producer_position) == (1, 1)


def centered():
    b = Sketch()
    x = b.apply("neg", b.input(4, 8))
    squares = b.apply("mul", x, x)
    (total,) = b.reduce(SUM, [squares], [1])
    column = b.unsqueeze(total, [1])
    fusion = b.fusion(b.apply("sub", x, column))
    s = Schedule(fusion)
    return fusion, s, [s[t] for t in (x, squares, total, column)]


def test_inlining_stops_at_unmappable_reduced_and_trailing_broadcast_axes():
    fusion, s, stages = centered()
    s.inline_most()
    assert [stage.position for stage in stages] == [1, 2, 1, 1]
    check_schedule(s, fusion)


@pytest.mark.parametrize(("how", "legal"), [(UNROLL, True), (VECTOR, False)])
def test_inlining_most_stops_at_an_unrolled_axis_and_any_inlining_at_a_vector(how, legal):
    fusion, s, (_, squares, _, _) = centered()
    squares.bind({squares.loop[1]: how})
    s.inline_most()
    assert squares.position == 1
    if legal:
        s.inline_at({squares: 2})
    else:
        with pytest.raises(ScheduleError, match="only up to 1"):
            s.inline_at({squares: 2})
    check_schedule(s, fusion)


def test_an_inlined_loop_cannot_be_transformed():
    _, s, (x, *_) = centered()
    s.inline_most()
    with pytest.raises(ScheduleError, match="inlined already"):
        x.split(x.loop[0], 2)
