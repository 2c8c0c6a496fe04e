"""Has the backward pass of a reverse `associative_scan` read the result that the program sees.

PyTorch writes such a scan as a forward scan between two flips. Its gradient needs the scan's own result, which is in
flipped order. Saving that would take a kernel of its own, so the gradient flips the final result back instead.
"""

import operator
from functools import partial

import torch
from torch.fx import Graph

from fusile.aten.graphs import calls_of, insert
from fusile.torch_api import partitioning


def save_scans_unflipped(joint: Graph) -> None:
    for flip in calls_of(joint, torch.ops.aten.flip.default):
        source, axes = flip.args
        is_scan = source.target is operator.getitem and source.args[0].target is torch.ops.higher_order.associative_scan
        if is_scan and partitioning.is_forward(flip):
            for user in [user for user in source.users if user > flip and not partitioning.is_forward(user)]:
                flipped_back = insert(user, partial(torch.flip, dims=axes), flip)
                partitioning.never_save(flipped_back)
                user.replace_input_with(source, flipped_back)
