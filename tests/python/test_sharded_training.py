"""A model under FSDP2, DDP, tensor and context parallelism has the gradients that it has on one device."""

import collections
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from cases import Case, assert_accurate, named
from drawn_masks import Pattern
from ranks import Ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import clearhead
from clearhead import parallel

WIDTH = 32
PACKS = ((24, 8, 32), (8, 40, 16))  # one for each data-parallel rank
LENGTHS = ((21, 8, 3), (1, 40, 15))


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


@functools.cache
def mesh_of(device, *shape):
    if device == "cuda":
        torch.cuda.set_device(0)
    names = ("outer", "inner")[: len(shape)]
    return DeviceMesh(device, torch.arange(dist.get_world_size()).view(shape), mesh_dim_names=names)


class Layer(nn.Module):
    def __init__(self, heads, dim, with_sinks):
        super().__init__()
        self.dim, self.attend = dim, clearhead.attention
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * dim, bias=False) for _ in range(3))
        self.out = nn.Linear(heads * dim, WIDTH, bias=False)
        self.sinks = nn.Parameter(torch.randn(heads)) if with_sinks else None
        self.saving = None

    def body(self, x, starts, lengths, offset):
        q, k, v = (projection(x).unflatten(-1, (-1, self.dim)) for projection in (self.q, self.k, self.v))
        options = {"cu_seqlens_q": starts, "lengths_q": lengths, "sequence_offset": offset, "sinks": self.sinks}
        return x + self.out(self.attend(q, k, v, layout="thd", causal=True, dropout=0.3, **options).flatten(1))

    def forward(self, *inputs):
        if self.saving is None:
            return self.body(*inputs)
        return checkpoint(self.body, *inputs, use_reentrant=False, context_fn=self.saving)


class Model(nn.Module):
    def __init__(self, device, layers=2, heads=4, dim=16):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(heads, dim, index % 2) for index in range(layers)).to(device)

    def forward(self, x, *description):
        for layer in self.layers:
            x = layer(x, *description)
        return x

    def checkpoint_layers(self, operators):
        for layer in self.layers:
            layer.saving = functools.partial(create_selective_checkpoint_contexts, list(operators))

    def compile_layers(self, backend):
        torch._dynamo.reset()
        torch._inductor.config.fallback_random = True  # Inductor's own generator would draw other seeds
        torch._inductor.config.compile_threads = 1
        for layer in self.layers if backend else ():
            layer.compile(fullgraph=True, backend=backend)


def batch(device, *parts):
    """The input, starts, lengths and sequence offset of these data-parallel ranks' packs, joined."""
    x = torch.randn(2, 64, WIDTH, generator=torch.Generator().manual_seed(1))[list(parts)].flatten(0, 1)
    starts = torch.tensor([0, *itertools.accumulate(size for part in parts for size in PACKS[part])])
    lengths = torch.tensor([length for part in parts for length in LENGTHS[part]])
    return x.to(device), starts.to(device), lengths.to(device), parts[0] * len(PACKS[0])


def gradients(model, inputs, weight=1.0, autocast=False):
    torch.manual_seed(2)  # every rank draws the same dropout seeds
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        out = model(*inputs)
    (weight * out.sin().sum()).backward()
    return [whole(parameter.grad) for parameter in model.parameters()]


def whole(x):
    """Through the CPU, since gloo lacks some collectives on GPUs."""
    if not isinstance(x, DTensor):
        return x.cpu()
    (placement,), local = x.placements, x.to_local().cpu().contiguous()
    parts = [torch.empty_like(local) for _ in range(x.device_mesh.size())]
    dist.all_gather(parts, local, x.device_mesh.get_group())
    return torch.cat(parts, placement.dim)


def assert_same(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def forward_calls(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = run()

    def is_innermost(event):
        """An operator is recorded again under autograd and under each dispatch mode."""
        below = list(event.cpu_children)
        for child in below:
            below += child.cpu_children
        return all(child.name != event.name for child in below)

    # A saved result is handed back without running the kernel, which alone allocates.
    events = [event for event in profile.events() if event.name.startswith("clearhead::") and is_innermost(event)]
    ran = [event for event in events if allocates(event)]
    return results, collections.Counter(event.name.removeprefix("clearhead::") for event in ran)


def allocates(event):
    return "empty" in event.name or any(map(allocates, event.cpu_children))


def shard_fully(model, mesh):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)


def check_fsdp(device, backend, autocast):
    sizes = {"layers": 4, "heads": 24, "dim": 128}
    expected = gradients(Model(device, **sizes), batch(device, 0, 1), autocast=autocast)
    model = Model(device, **sizes)
    model.compile_layers(backend)
    shard_fully(model, mesh_of(device, 2))
    actual = gradients(model, batch(device, dist.get_rank()), weight=2, autocast=autocast)
    assert_same(actual, expected, 4 * torch.finfo(torch.bfloat16).eps if autocast else 1e-5)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_four_packed_layers_of_24_heads_of_128_under_fsdp(two, device, backend):
    two.run(check_fsdp, device, backend, False)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_fsdp_in_bfloat16(two, backend):
    two.run(check_fsdp, "cuda", backend, True)


def check_forward_runs_once(device, backend):
    expected = gradients(Model(device), batch(device, 0, 1))
    for operators, runs in ((parallel.OPERATORS_TO_SAVE, 1), ((), 2)):
        model = Model(device)
        model.checkpoint_layers(operators)
        model.compile_layers(backend)
        shard_fully(model, mesh_of(device, 2))
        step = functools.partial(gradients, model, batch(device, dist.get_rank()), weight=2)
        step()
        model.zero_grad()
        actual, calls = forward_calls(step)
        assert (calls["forward"], calls["backward"]) == (runs * len(model.layers), len(model.layers)), calls
        assert_same(actual, expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_forward_runs_once_under_fsdp_and_selective_checkpointing(two, device, backend):
    two.run(check_forward_runs_once, device, backend)


@pytest.mark.gpu
def test_forward_runs_once_under_inductor(two):
    two.run(check_forward_runs_once, "cuda", "inductor")


def check_ddp(device, backend):
    expected = gradients(Model(device), batch(device, 0, 1))
    model = nn.parallel.DistributedDataParallel(Model(device))
    if backend:
        torch._dynamo.reset()
        model = torch.compile(model, backend=backend)
    assert_same(gradients(model, batch(device, dist.get_rank()), weight=2), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_ddp(two, device, backend):
    two.run(check_ddp, device, backend)


def split_heads(model, mesh):
    for layer in model.layers:
        plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"} | {"out": RowwiseParallel()}
        parallelize_module(layer, mesh, plan)
        if layer.sinks is not None:
            layer.sinks = nn.Parameter(distribute_tensor(layer.sinks.detach(), mesh, [Shard(0)]))


def check_tensor_parallel(device, backend):
    expected = gradients(Model(device), batch(device, 0, 1))
    model = Model(device)
    split_heads(model, mesh_of(device, 2))
    model.compile_layers(backend)
    assert_same(gradients(model, batch(device, 0, 1)), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_tensor_parallel(two, device, backend):
    two.run(check_tensor_parallel, device, backend)


def check_tensor_and_context_parallel(device, method, backend):
    # PyTorch 2.16 cannot compile a checkpoint that holds a DTensor and any random draw on the CPU, so seeds are given.
    seeds = [torch.tensor([seed], device=device) if backend else None for seed in (11, 12)]
    mesh, model, alone = mesh_of(device, 2, 2), Model(device), Model(device)
    group = mesh.get_group("outer")
    split_heads(model, mesh["inner"])
    for layer, lone_layer, seed in zip(model.layers, alone.layers, seeds, strict=True):
        layer.attend = functools.partial(parallel.attention, group=group, method=method, seed=seed)
        lone_layer.attend = functools.partial(clearhead.attention, seed=seed)
    expected = gradients(alone, batch(device, 0, 1))
    model.checkpoint_layers(parallel.OPERATORS_TO_SAVE)
    model.compile_layers(backend)
    x, starts, *rest = batch(device, 0, 1)
    step = functools.partial(
        gradients, model, (parallel.shard(x, group=group, dim=0, cu_seqlens=starts), starts, *rest)
    )
    step()
    model.zero_grad()
    actual, calls = forward_calls(step)
    assert calls[f"{method}_forward"] == len(model.layers), calls
    for gradient in actual:
        dist.all_reduce(gradient, group=group)
    assert_same(actual, expected)


@pytest.mark.parametrize(("method", "backend"), [("ring", None), ("all_to_all", None), ("ring", "aot_eager")])
def test_two_by_two_tensor_and_context_parallel(four, device, method, backend):
    four.run(check_tensor_and_context_parallel, device, method, backend)


BASE = Case(queries=24, batch=4, heads=12, dim=16, dtype=torch.float32, dropout=0.3, grad_lse=True, max_logit=True)
DTENSOR_CASES = {
    "everything": BASE.but(kv_heads=4, mask="b1qk", bias="hqk", alibi="bh", sinks=torch.float32, head_offset=2),
    "one key head": BASE.but(kv_heads=1, layout="bhsd", bias="b11k", lengths_kv=(3, 24, 0, 9), sequence_offset=7),
    "ranges by key head": BASE.but(kv_heads=3, mask=Pattern("ranges", "scattered", "bg", entries=2)),
    "indices by head": BASE.but(mask=Pattern("indices", "scattered", "1h", entries=3, block=(2, 3))),
    "odd key heads": BASE.but(kv_heads=3, layout="sbhd", alibi="h", return_lse=False, grad_lse=False),
}


def check_dtensors(case, axes):
    mesh, call = mesh_of("cpu", 2, 2), case.build("cpu")
    placements = [Replicate() if axis == "-" else Shard(case.layout.index(axis)) for axis in axes]
    leaves = {name: getattr(call, name).requires_grad_() for name in "qkv"}
    leaves |= {name: call.keywords[name] for name in ("bias", "sinks") if name in call.keywords}
    q, k, v = (DTensor.from_local(leaves[name], mesh, [Replicate()] * 2) for name in "qkv")
    returned = clearhead.attention(q.redistribute(mesh, placements), k, v, **call.keywords)
    assert list(returned[0].placements) == placements

    names = ["out", *["lse"] * case.return_lse, "max_logit"]
    results = {name: x.full_tensor() for name, x in zip(names, returned, strict=True)}
    loss = (results["out"] * call.grad_out).sum()
    if case.grad_lse:
        loss = loss + (results["lse"] * call.grad_lse).sum()
    results |= zip([f"d{name}" for name in leaves], torch.autograd.grad(loss, list(leaves.values())), strict=True)
    assert_accurate(call, {name: x.detach() for name, x in results.items()}, case)


@pytest.mark.parametrize("axes", ["bh", "hh", "-h", "bb"])
@named(DTENSOR_CASES)
def test_dtensors_sharded_by_batch_and_head(four, case, axes):
    four.run(check_dtensors, case, axes)


def check_dtensors_with_counted_values():
    mesh, x = mesh_of("cpu", 2), torch.randn(2, 8, 6, 16, generator=torch.Generator().manual_seed(0))
    by_head = distribute_tensor(x, mesh, [Shard(2)])
    out = clearhead.attention(by_head, by_head, 8, layout="bshd")
    torch.testing.assert_close(out.full_tensor(), clearhead.attention(x, x, x[..., :8], layout="bshd"))


def test_dtensors_with_counted_values(two):
    two.run(check_dtensors_with_counted_values)


def check_dtensor_refusals():
    mesh, x = mesh_of("cpu", 2), torch.randn(2, 8, 6, 16)
    by_head = distribute_tensor(x, mesh, [Shard(2)])
    for q, keywords, error, message in (
        (distribute_tensor(x, mesh, [Shard(1)]), {}, ValueError, "clearhead.parallel.attention"),
        (distribute_tensor(x[:, :, :3], mesh, [Shard(2)]), {}, ValueError, "3 heads in 2 shards"),
        (by_head, {"k": x}, TypeError, "k is a Tensor"),
        (by_head, {"sinks": torch.zeros(3)}, ValueError, "pass the whole sinks"),
        (by_head, {"mask": clearhead.Mask.from_indices(torch.zeros(2, 3, 8, 1).int())}, ValueError, "the whole mask"),
        (by_head, {"layout": "thd"}, ValueError, "q has 4 dimensions"),
    ):
        with pytest.raises(error, match=message):
            clearhead.attention(**{"q": q, "k": q, "v": q, "layout": "bshd"} | keywords)


def test_dtensor_refusals(two):
    two.run(check_dtensor_refusals)
