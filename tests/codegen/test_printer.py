"""What generated CUDA looks like. Accept a deliberate change with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from support import compile_traced, normal

from fusile.codegen.printer import print_kernel
from fusile.lower.passes import lower
from fusile.schedulers.row.plan import RowPlan

expecttest = pytest.importorskip("expecttest")


def test_a_row_kernel():
    x = normal(100, 512, dtype=torch.bfloat16)
    (segment,) = compile_traced(lambda x: x - x.amax(1, keepdim=True), x).runners
    plan = RowPlan(vector_width=8, threads_per_row=32, rows_per_block=4, unroll=2)
    source = print_kernel(lower(plan.schedule(segment.fusion).schedule), "centered", notes=[str(plan)])
    expecttest.assert_expected_inline(
        source.text,
        """\
// RowPlan(vector_width=8, threads_per_row=32, rows_per_block=4, unroll=2)
#include "fusile.cuh"

extern "C" __global__ void __launch_bounds__(128) centered(
    const bf16* __restrict__ in0,
    bf16* __restrict__ out0) {
  using Index = int;
  const Index tx = threadIdx.x;
  const Index ty = threadIdx.y;
  const Index bx = blockIdx.x;
  __builtin_assume(0 <= tx && tx <= 31);
  __builtin_assume(0 <= ty && ty <= 3);
  __builtin_assume(0 <= bx && bx <= 24);
  Packed<bf16, 16> t0;
  #pragma unroll
  for (Index i4 = 0; i4 < 2; ++i4) {
    load<8>(&t0[i4 * 8], &in0[bx * 2048 + ty * 512 + i4 * 256 + tx * 8]);
  }
  float t2_acc = -infinity();
  #pragma unroll
  for (Index i4 = 0; i4 < 2; ++i4) {
    #pragma unroll
    for (Index i5 = 0; i5 < 8; ++i5) {
      float t1 = float(t0[i4 * 8 + i5]);
      Max::combine(t2_acc, t1);
    }
  }
  combine_lanes<Max, 1, 32>(t2_acc);
  float t2 = t2_acc;
  float t3 = t2;
  bf16 t4 = bf16(t3);
  keep_packed(t0);
  #pragma unroll
  for (Index i4 = 0; i4 < 2; ++i4) {
    Packed<bf16, 8> t5;
    #pragma unroll
    for (Index i5 = 0; i5 < 4; ++i5) {
      assign_pair<bf16>(t5[i5 * 2], t5[i5 * 2 + 1], sub_pair<bf16>(t0[i4 * 8 + i5 * 2], t0[i4 * 8 + i5 * 2 + 1], t4, t4));
    }
    store<8>(&out0[bx * 2048 + ty * 512 + i4 * 256 + tx * 8], &t5[0]);
  }
}
""",
    )
