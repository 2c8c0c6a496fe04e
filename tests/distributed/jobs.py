"""What each rank of a test's job runs: `jobs.py NAME...` calls those functions."""

import copy
import gc
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases.recipes import follow
from fuzzing.distributed_fuzzer import fuzz
from support import DEVICE, assert_as_accurate, integers, latest_program, spare_overheads
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import fusile
from fusile import DataType, DefinitionError, FusionDefinition, ParallelType, ScheduleError, multidevice
from fusile.frontends.torch.backend import make_backend
from fusile.host.program import Deallocate, ForLoop, LaunchKernel, Wait
from fusile.ir.concurrent import Collective
from fusile.options import Options
from fusile.torch_api.distributed import has_nccl

WORLD = multidevice.Communicator.instance()
RANK, SIZE = WORLD.rank(), WORLD.size()
MESH = multidevice.DeviceMesh(range(SIZE))
X, Y, STREAM = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.stream


def sharded(tv, axis=None, mesh=MESH):
    tv.set_device_mesh(mesh)
    if axis is not None:
        tv.outer_split(axis, mesh.shape[-1]).axis(axis).parallelize(X)
    return tv


def define(body, inputs, axes):
    """Returns the definition, its output, and this rank's shards."""
    with FusionDefinition() as fd:
        given = [fd.define_tensor([-1] * x.dim(), dtype=DataType.Float) for x in inputs]
        fd.add_output(result := body(fd.ops, *given))
    shards = [multidevice.shard_tensor(x, sharded(tv, axis)) for x, tv, axis in zip(inputs, given, axes, strict=True)]
    return fd, result, shards


def collectives(part):
    return [node.name for node in part if isinstance(node, Collective)]


def each_resharding_takes_its_collective():
    x = integers(4 * SIZE, 2 * SIZE)
    cases = [
        (lambda o, x: sharded(o.set(x)), 0, x, ["all_gather"]),
        (lambda o, x: sharded(o.set(x), 1), 0, x, ["all_to_all"]),
        (lambda o, x: sharded(o.set(x), 1), None, x, []),
        (lambda o, x: sharded(o.sum(x, [1])), 1, x.sum(1), ["all_reduce"]),
        (lambda o, x: sharded(o.sum(x, [1]), 0), 1, x.sum(1), ["reduce_scatter"]),
        (lambda o, x: sharded(o.max(x, [1])), 1, x.amax(1), ["all_gather"]),
    ]
    for body, axis, wanted, names in cases:
        fd, result, shards = define(body, [x], [axis])
        assert torch.equal(fd.validate(shards)[0], multidevice.shard_tensor(wanted, result))
        assert collectives(latest_program(fd).nodes) == names


def tensors_move_between_meshes():
    x, last = integers(4, 6), multidevice.DeviceMesh([SIZE - 1])
    others = (
        [(multidevice.DeviceMesh(range(SIZE - 1)), "broadcast" if SIZE > 2 else "send_receive")] if SIZE > 1 else []
    )
    for mesh, name in (*others, (MESH, None)):
        with FusionDefinition() as fd:
            given = sharded(fd.from_pytorch(x), mesh=last)
            fd.add_output(sharded(fd.ops.set(fd.ops.neg(given)), mesh=mesh))
        (got,) = fd.execute([x if RANK == SIZE - 1 else torch.full_like(x, torch.nan)])
        assert torch.equal(got, -x) if mesh.size > RANK else got.numel() == 0
        assert not name or collectives(latest_program(fd).nodes) == [name]


def a_tensor_that_stays_on_its_rank_is_still_copied():
    last = multidevice.DeviceMesh([SIZE - 1])
    for source, destination in (MESH, last), (last, MESH):
        x = integers(2, 4)
        with FusionDefinition() as fd:
            given = sharded(fd.from_pytorch(x), mesh=source)
            fd.add_output(fd.ops.add(given, 100.0), given)
            fd.add_output(sharded(fd.ops.neg(given), mesh=destination))
        (got,) = fd.execute([x.clone()])
        assert torch.equal(got, -x) or RANK < SIZE - 1


def shards_have_any_layout_and_type():
    x = integers(2 * SIZE, 2 * SIZE)
    z = torch.complex(x, x.T)
    for whole in x.T, x[:1].expand_as(x), x[:, :1].expand_as(x), x[:0], z, z.T, z.conj():
        for out in None, 0:
            with FusionDefinition() as fd:
                given = sharded(fd.from_pytorch(whole), 1)
                for result in (results := [fd.ops.neg(given), fd.ops.set(given)]):
                    fd.add_output(sharded(result, out))
            shard = multidevice.shard_tensor(whole, given)
            got = fd.execute([shard.conj().clone().conj() if whole.is_conj() else shard])
            assert all(map(torch.equal, got, map(multidevice.shard_tensor, (-whole, whole), results)))


def expanded_shards_may_differ():
    shard = torch.full((1, 4), RANK + 1.0, device=DEVICE).expand(3, 4)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(sharded(fd.from_pytorch(shard), 0), [0]))
    assert fd.execute([shard])[0].tolist() == [3 * sum(range(SIZE + 1))] * 4


def devices_share_a_sum_and_its_result():
    x, w = integers(2 * SIZE, 2 * SIZE), integers(3, 2 * SIZE)
    fd, result, shards = define(lambda o, x, w: o.linear(x, w), [x, w], [1, 1])
    sharded(result.outer_split(-1, SIZE), 0).axis(-2).parallelize(X)
    assert torch.equal(fd.execute(shards)[0], MESH.shard_tensor(x @ w.T, 0))
    assert collectives(latest_program(fd).nodes) == ["reduce_scatter"]


def products_overlap_with_collectives():
    rows, width = 6 * SIZE + 2 * SIZE, 2 * SIZE
    inputs = integers(rows, width), integers(width, width), integers(width)
    for axes, out, name in (
        ((0, 0, 0), 1, "all_gather"),
        ((0, None, None), None, "all_gather"),
        ((1, 1, None), None, "all_reduce"),
        ((1, 1, None), 0, "reduce_scatter"),
    ):
        for chunks in (2, 3):
            fd, result, shards = define(lambda o, *given: o.linear(*given), inputs, axes)
            sharded(result, out).outer_split(int(out == 0), chunks).axis(int(out == 0)).parallelize(STREAM)
            assert torch.equal(fd.execute(shards)[0], multidevice.shard_tensor(F.linear(*inputs), result))
            loop = next(node for node in latest_program(fd).nodes if isinstance(node, ForLoop))
            assert collectives(loop.body) == [name] and not collectives(latest_program(fd).nodes)
            assert any(getattr(node, "name", "") == "linear" for node in loop.body)


def a_wait_sinks_to_the_first_use():
    x, w = integers(2 * SIZE, 4), integers(4, 4)
    fd, _, shards = define(lambda o, x, w: o.matmul(sharded(o.set(x)), o.matmul(w, w)), [x, w], [0, None])
    assert torch.equal(fd.execute(shards)[0], x @ w @ w)
    kinds = [type(node).__name__ for node in latest_program(fd).nodes if not isinstance(node, Deallocate)]
    assert kinds[:4] == ["Collective", "Matmul", "Wait", "Matmul"], kinds


def a_mesh_has_two_axes():
    mesh = multidevice.DeviceMesh(torch.arange(SIZE).view(2 - SIZE % 2, -1))
    x, w = integers(8, 8), integers(6, 8)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(w)
        fd.add_output(fd.ops.linear(a, b))
    sharded(a, 1, mesh).outer_split(0, mesh.shape[0]).axis(0).parallelize(Y)
    sharded(b, 1, mesh)
    (got,) = fd.execute([multidevice.shard_tensor(x, a), multidevice.shard_tensor(w, b)])
    assert torch.equal(got, (x @ w.T).chunk(mesh.shape[0])[RANK // mesh.shape[1]])
    (sharding,) = fd.fec.get_output_shardings()
    assert (sharding.mesh, sharding.axis_sharded_on(Y), sharding.axis_sharded_on(X)) == (mesh, 0, -1)
    assert collectives(latest_program(fd).nodes) == ["all_reduce"]


def ranks_draw_the_same_numbers():
    with FusionDefinition() as fd:
        noise = fd.ops.uniform(0.0, 1.0, [SIZE, 8])
        fd.add_output(sharded(fd.ops.set(noise)))
        fd.add_output(sharded(fd.ops.set(noise), 0))
    torch.manual_seed(RANK)
    whole, part = fd.execute([])
    dist.all_gather(others := [torch.empty_like(part) for _ in range(SIZE)], part)
    assert torch.equal(whole, torch.cat(others)) and len(whole.unique()) == whole.numel()


def dtensors_go_in_and_out():
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    x, w = integers(6, 2 * SIZE), integers(2 * SIZE, 2 * SIZE)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.linear(a := fd.from_pytorch(x), fd.from_pytorch(w)))

    def run(*placements):
        given = (distribute_tensor(t, mesh, [p], src_data_rank=None) for t, p in zip((x, w), placements, strict=True))
        return fusile.execute_with_dtensors(fd, given)[0]

    for placements, wanted in ((Replicate(), Shard(0)), Shard(1)), ((Shard(1), Shard(-1)), Replicate()):
        got = run(*placements)
        assert (got.device_mesh, got.placements, got.shape) == (mesh, (wanted,), (6, 2 * SIZE))
        assert torch.equal(got.to_local(), MESH.shard_tensor(x @ w.T, 1 if wanted.is_shard() else -1))
    arriving = distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None).redistribute(
        mesh, [Replicate()], async_op=True
    )
    assert torch.equal(fusile.execute_with_dtensors(fd, [arriving, w])[0].to_local(), x @ w.T)
    sharded(a, 1)
    with pytest.raises(DefinitionError, match=r"input 0 \(tv0\) is scheduled as axis 1 on mesh_x .* but is replicated"):
        run(Replicate(), Shard(1))
    with pytest.raises(DefinitionError, match="input 0 is Partial"):
        fusile.execute_with_dtensors(fd, [DTensor.from_local(x, mesh, [Partial()]), w])


def an_aliased_output_bumps_the_version_counter():
    x, mesh = integers(2 * SIZE, 4), init_device_mesh(DEVICE.type, (SIZE,))
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(a := sharded(fd.from_pytorch(x), 0)), alias_input=a)
    shard, whole = MESH.shard_tensor(x, 0).clone(), distribute_tensor(x.clone(), mesh, [Shard(0)], src_data_rank=None)
    before = shard._version, whole._version
    fd.execute([shard])
    fusile.execute_with_dtensors(fd, [whole])
    assert torch.equal(shard, -MESH.shard_tensor(x, 0)) and torch.equal(whole.to_local(), shard)
    assert shard._version > before[0] and whole._version > before[1]


def mistakes_are_errors_on_every_rank():
    """No collective has started, so the job can go on."""
    x = integers(2 * SIZE, 4)
    for ranks in range(SIZE + 1), range(1, SIZE + 1):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(sharded(fd.from_pytorch(x), mesh=multidevice.DeviceMesh(ranks))))
        with pytest.raises(ScheduleError, match=rf"the world has the ranks 0 to {SIZE - 1}, but .*DeviceMesh"):
            fd.execute([x])
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(sharded(fd.from_pytorch(x, static_sizes=True), 0), [0]))
    with pytest.raises(
        DefinitionError, match=rf"on rank {SIZE - 1}, input 0 .* with size 2 on axis 0, but has the shape \[1, 4\]"
    ):
        fd.execute([x[: 1 if RANK == SIZE - 1 else 2]])
    fd.execute([x[:2]])
    if RANK == 0:  # with static sizes it needs no other rank from now on
        with pytest.raises(DefinitionError, match=r"^input 0 .* with size 2 on axis 0"):
            fd.execute([x[:1]])
    fd, _, shards = define(lambda o, x: o.sum(x, [0]), [x], [0])
    if SIZE > 1:
        with pytest.raises(DefinitionError, match=r"rank 0 has \[\[2, 4\]\] .* rank 1 \[\[1, 4\]\]"):
            fd.execute([x[: 1 if RANK == 1 else 2]])
        odd, _, given = define(lambda o, x: sharded(o.neg(x), 0), [integers(SIZE + 1, 4)], [None])
        with pytest.raises(DefinitionError, match=f"has size {SIZE + 1}, which {SIZE} devices cannot share evenly"):
            odd.execute(given)
        for rows in 1, 2:
            fd.execute([x[:rows]])
        for run in fd.execute, fd.validate:
            for rows in 1, 3:  # they ran before, or did not
                with pytest.raises(DefinitionError, match=rf"rank 0 has \[\[2, 4\]\] .* rank 1 \[\[{rows}, 4\]\]"):
                    run([x.repeat(2, 1)[: rows if RANK == 1 else 2]])
    assert torch.equal(fd.execute(shards)[0], x.sum(0))


def marks_that_cannot_hold_are_refused():
    def written_back(fd, x):
        fd.add_output(result := sharded(fd.ops.neg(sharded(x)), 0), x)
        return result

    def on_two_meshes(fd, x):
        values, places = fd.ops.topk(sharded(x), 2)
        fd.add_output(sharded(values, mesh=multidevice.DeviceMesh([0])))
        return sharded(places)

    refused = {
        "but is written to input 0": (SIZE, written_back),
        "the results of topk lie on one mesh": (SIZE, on_two_meshes),
        "has size 1, .* the shapes of whole tensors": (1, lambda fd, x: fd.ops.sum(sharded(x, 0), [0])),
    }
    for message, (rows, body) in refused.items() if SIZE > 1 else ():
        with FusionDefinition() as fd:
            fd.add_output(body(fd, fd.from_pytorch(given := integers(rows, 4))))
        with pytest.raises((DefinitionError, ScheduleError), match=message):
            fd.execute([given])


def the_manual_is_right():
    rows, weight = integers(4 * SIZE, 2 * SIZE), integers(5, 2 * SIZE)
    names = {"rows": rows, "weight": weight} | {name: getattr(fusile, name) for name in fusile.__all__}
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    streams, meshes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(streams, names)
    exec(streams.partition("\n\n")[0] + "\n" + meshes, names)
    assert torch.equal(names["result"], F.linear(rows, weight).relu())
    assert torch.equal(names["my_rows"], names["result"].chunk(SIZE)[RANK])


def random_definitions():
    seen = fuzz(range(60), DEVICE) + fuzz(range(60, 63), DEVICE, kernels=True)
    assert {"all_gather", "all_reduce", "all_to_all", "all_gather in a loop"} <= set(seen)


# torch.compile


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def check_training(parallelize, axis):
    """Against one process with the whole batches. Returns the host programs."""
    model, batches = nn.Sequential(Layer(), Layer()).to(DEVICE), torch.randn(3, 4, 8, 16).to(DEVICE)
    eager, exact = train(copy.deepcopy(model), batches), train(copy.deepcopy(model).double(), batches.double())
    graphs = []
    backend = make_backend(Options.parse(), lambda _, graph: graphs.append(graph))
    model = parallelize(model, backend)
    for ours, *theirs in zip(train(model, batches.chunk(SIZE, 1 + axis)[RANK]), eager, exact, strict=True):
        if isinstance(ours, DTensor):
            (placement,) = ours.placements
            ours, theirs = (
                ours.to_local(),
                [t.chunk(SIZE, placement.dim)[RANK] if placement.is_shard() else t for t in theirs],
            )
        assert_as_accurate(ours.detach(), *(t.detach() for t in theirs))
    assert any(isinstance(node, LaunchKernel) for graph in graphs for node in graph.program.nodes)
    return [graph.program for graph in graphs]


def training_under_ddp():
    def parallelize(model, backend):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004), backend=backend)

    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        assert len(check_training(parallelize, 0)) > 2, "Dynamo did not cut the graph at DDP's buckets"


def training_by_the_recipe_for_ddp():
    check_training(lambda model, backend: follow("DDP", backend, model=model)["model"], 0)


def training_under_fsdp():
    def parallelize(model, backend):
        return follow("FSDP2", backend, model=model, layers=model)["model"]

    check_training(parallelize, 0)


def training_with_tensor_parallelism():
    def parallelize(model, backend):
        mesh = init_device_mesh(DEVICE.type, (SIZE,))
        for layer in model:
            up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
            parallelize_module(layer, mesh, {"norm": SequenceParallel(), "up": up, "down": down})
        model.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] / SIZE,))  # each rank's loss is a mean
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
        return model

    found = [node for program in check_training(parallelize, 1) for node in program.nodes]
    assert not any("wait_tensor" in getattr(node, "name", "") for node in found)
    assert len(collectives(found)) == sum(isinstance(node, Wait) for node in found) >= (8 if SIZE > 1 else 0)


# Jobs that must fail


def a_rank_dies():
    fd, _, shards = define(lambda o, x: o.sum(x, [0]), [integers(2 * SIZE, 4)], [0])
    fd.execute(shards)
    if RANK == 1:
        os._exit(3)
    fd.execute(shards)


def a_rank_dies_before_the_first_call():
    fd, _, shards = define(lambda o, x: o.sum(x, [0]), [integers(2 * SIZE, 4)], [0])
    WORLD.barrier()
    if RANK == 1:
        os._exit(3)
    fd.execute(shards)


# Running


def gather_through_the_cpu(x, size, group):
    """Gloo lacks the collective that PyTorch's functional all-gather needs for CUDA tensors."""
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_gather_into_tensor(x.cpu(), size, group)).to(x.device)


if __name__ == "__main__":
    spare_overheads()
    gc.freeze()
    if not has_nccl():
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", gather_through_the_cpu)
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        torch.compiler.reset()
        globals()[name]()
    dist.destroy_process_group()
