"""Chooses other plans than the ranking's for the segments of a program, as values for `Options.pinned_plans`.

A program is first compiled as usual, which shows its segments. It is then compiled again with the chosen plans:

    pinned = choose_plans(compiled.graphs, lambda plans: reversed(plans))  # the slowest plan of each segment
    again = Compilation(fn, pinned_plans=pinned)
"""

from fusile.runtime.specialization import Specializer
from fusile.runtime.variant import Variant


def choose_plans(graphs, order):
    """Returns a plan for each segment of the graphs, and for each finishing kernel of those plans.

    `order` gets a segment's ranked plans, and returns them in the order of preference. The first that fits the device
    is chosen. If it returns none, the segment is left to the ranking.
    """
    pinned = {}

    def choose(specializer, sizes, alignments, context):
        specialization = specializer.at(sizes, alignments)
        plans = order(list(specialization.plans(context.device)))
        variants = (Variant(specialization, plan, (), context, specializer.count) for plan in plans)
        chosen = next((variant for variant in variants if variant.fits), None)
        if chosen is None:
            return
        pinned[specializer.fusion.identity] = chosen.plan
        if chosen.finish:
            finishing = Specializer(chosen.finish, 1, is_finish=True, is_invariant=specializer.is_invariant)
            choose(finishing, specialization.sizes, None, context)

    for graph in graphs:
        for segment, runner in graph.runners.items():
            sizes = tuple(size.evaluate(graph.hints) for size in segment.sizes)
            alignments = list(runner._reuse)[-1]  # those of the latest call, or None if all its pointers were aligned
            choose(runner.specializer, sizes, alignments, runner.context)
    return pinned
