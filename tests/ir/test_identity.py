"""Fusions share a kernel only if every field of every op agrees."""

from dataclasses import dataclass, fields, replace

import pytest
import torch
from support import Sketch

from fusile.ir.builder import constant
from fusile.ir.ops import Elementwise, Origin


def scaled(factor=2.0):
    s = Sketch()
    return s.fusion(s.apply("mul", s.input(4, 8), constant(factor, torch.float32)))


def with_op(fusion, op):
    return replace(fusion, ops=(op,))


def test_source_lines_do_not_count():
    a, b = scaled(), scaled()
    assert a.identity == with_op(b, replace(b.ops[0], origin=Origin("aten.mul", "model.py:3"))).identity


@pytest.mark.parametrize(("a", "b", "same"), [(0.0, -0.0, False), (2.0, 3.0, False), (torch.nan, torch.nan, True)])
def test_constants_count_by_their_bits(a, b, same):
    assert (scaled(a).identity == scaled(b).identity) == same


def test_a_new_field_counts_though_it_does_not_print():
    @dataclass(frozen=True, eq=False, kw_only=True)
    class Saturating(Elementwise):
        saturates: bool

    def variant(saturates):
        fusion = scaled()
        given = {field.name: getattr(fusion.ops[0], field.name) for field in fields(Elementwise)}
        return with_op(fusion, Saturating(**given, saturates=saturates))

    assert str(variant(True)) == str(variant(False))
    assert variant(True).identity != variant(False).identity
    assert variant(True).identity == variant(True).identity
