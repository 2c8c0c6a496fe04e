"""`AttentionPlan`, whose fields are those of a `Tiling`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusile.schedulers.analysis import Analysis
from fusile.schedulers.attention.kernel import write_kernel
from fusile.schedulers.attention.layout import Tiling
from fusile.schedulers.attention.problem import Problem
from fusile.schedulers.attention.splits import Splits
from fusile.schedulers.attention.sums import Workspace
from fusile.schedulers.scheduler import Generated, Plan


@dataclass(frozen=True)
class AttentionPlan(Tiling, Plan):
    harmless_spill = 64  # Most spills are in the branch for partial tiles.

    @property
    def tiling(self) -> object:
        return self.consumers, self.columns, self.overlaps, self.splits

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        problem = Problem(analysis)
        kernel = write_kernel(problem, self)
        if verify:
            kernel.verify()
        generated = Generated(kernel, self, blocks_per_sm=self.blocks_per_sm)
        if self.splits > 1:
            splits = Splits(problem, self.splits)
            return replace(generated, workspaces=tuple(splits.workspaces.values()), finish=splits.finishing())
        if problem.batch_sum:
            workspace = Workspace(problem.batch_sum)
            finish = workspace.finishing(analysis.fusion)
            return replace(generated, workspaces=(workspace.tensor,), finish=finish, adds_to_workspaces=True)
        return generated
