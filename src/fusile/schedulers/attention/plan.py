"""`AttentionPlan`, whose fields are those of a `Tiling`."""

from __future__ import annotations

from dataclasses import dataclass

from fusile.schedulers.analysis import Analysis
from fusile.schedulers.attention.kernel import write_kernel
from fusile.schedulers.attention.layout import Tiling
from fusile.schedulers.attention.problem import Problem
from fusile.schedulers.attention.sums import Workspace
from fusile.schedulers.scheduler import Generated, Plan


@dataclass(frozen=True)
class AttentionPlan(Tiling, Plan):
    harmless_spill = 32

    @property
    def tiling(self) -> object:
        return self.consumers, self.columns, self.overlaps

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        problem = Problem(analysis)
        kernel = write_kernel(problem, self)
        if verify:
            kernel.verify()
        if problem.batch_sum is None:
            return Generated(kernel, self, blocks_per_sm=self.blocks_per_sm)
        workspace = Workspace(problem.batch_sum)
        finish = workspace.finishing(analysis.fusion)
        return Generated(kernel, self, (workspace.tensor,), finish, self.blocks_per_sm, adds_to_workspaces=True)
