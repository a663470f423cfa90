"""CUDA graphs, streams and host waits."""

import functools
import subprocess
import sys

import pytest
import torch
from steps import assert_fresh_and_consistent, assert_same, mask_probe, masks_of_step, randn, step, uniform_attention

import clearhead

pytestmark = pytest.mark.gpu


def packed_step(qkv, starts, backend, **options):
    def attend(qkv):
        return clearhead.attention(
            *qkv.unbind(1), layout="thd", cu_seqlens_q=starts, causal=True, return_lse=True, backend=backend, **options
        )

    return step(attend, qkv)


def capture(function):
    """Returns a function that replays `function` and gives copies of its results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()

    def replay():
        graph.replay()
        return [result.clone() for result in results]

    return replay


def test_a_graph_replays_with_new_lengths_and_a_new_seed(gpu_target):
    qkv = randn(1024, 3, 2, 64, device="cuda")
    starts, seed = torch.tensor([0, 512, 1024], device="cuda"), torch.tensor([1], device="cuda")
    run = functools.partial(packed_step, qkv, starts, gpu_target.backend, dropout=0.1, seed=seed, deterministic=True)
    replay = capture(run)
    for new_starts in ([0, 24, 1024], [0, 0, 700], [0, 512, 1024]):
        starts.copy_(torch.tensor(new_starts))
        seed += 1
        assert_same(replay(), run())


def test_a_graph_of_the_faster_backward_replays_with_new_lengths(gpu_target):
    qkv, starts = randn(1024, 3, 2, 64, device="cuda"), torch.tensor([0, 512, 1024], device="cuda")
    run = functools.partial(packed_step, qkv, starts, gpu_target.backend, deterministic=False)
    replay = capture(run)
    for new_starts in ([0, 24, 1024], [0, 300, 700]):
        starts.copy_(torch.tensor(new_starts))
        torch.testing.assert_close(replay(), run())  # sums in another order may round the other way


@pytest.mark.backends("hopper")
@pytest.mark.parametrize("sequences", [5, 40])
@pytest.mark.parametrize("dim", [128, 192])
def test_kernels_that_start_early_never_read_what_the_step_before_left(dim, sequences, gpu_target):
    qkv, starts = randn(16384, 3, 8, dim, device="cuda"), torch.zeros(sequences + 1, dtype=torch.int32, device="cuda")
    run = functools.partial(packed_step, qkv, starts, gpu_target.backend, deterministic=True)
    replay = capture(run)
    for _ in range(20):
        starts[1:] = torch.randint(16385, (sequences,), device="cuda").sort().values
        # With lengths, each kernel waits for the whole of the one before.
        assert_same(replay(), run(lengths_q=starts.diff()))


def test_a_graph_replays_with_a_new_boolean_mask(gpu_target):
    q, mask = randn(2, 384, 2, 64, device="cuda"), torch.ones(384, 384, dtype=torch.bool, device="cuda").tril()
    options = {"layout": "bshd", "mask": mask, "deterministic": True, "backend": gpu_target.backend}
    run = functools.partial(step, lambda q: clearhead.attention(q, q, q, **options), q)
    replay = capture(run)
    mask.logical_not_()
    assert_same(replay(), run())


def test_each_replay_draws_a_new_dropout_mask(gpu_target):
    attend = functools.partial(uniform_attention, backend=gpu_target.backend)
    v = mask_probe("cuda")  # a graph does not keep its inputs alive
    replay = capture(functools.partial(masks_of_step, attend, v))
    assert_fresh_and_consistent([replay() for _ in range(3)])


def test_a_graph_refuses_lengths_on_the_cpu():
    q = torch.zeros(2, 8, 1, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(ValueError, match=r"lengths_kv is on the CPU.*Move it to cuda:0"):
        capture(lambda: [clearhead.attention(q + 0, q, q, layout="bshd", lengths_kv=torch.tensor([8, 3]))])


@pytest.mark.parametrize("on_cpu", ["starts", "lengths", "seed", "starts lengths seed"])
def test_lengths_and_seeds_on_the_cpu_give_the_same_results(on_cpu, gpu_target):
    qkv = randn(300, 3, 2, 64, device="cuda")
    values = {"starts": torch.tensor([0, 100, 290]).int(), "lengths": torch.tensor([90, 190]), "seed": torch.tensor(7)}

    def run(stay):
        starts, lengths, seed = (value if name in stay else value.cuda() for name, value in values.items())
        return packed_step(
            qkv, starts, gpu_target.backend, lengths_q=lengths, dropout=0.1, seed=seed, deterministic=True
        )

    assert_same(run(on_cpu), run(""))


@pytest.mark.parametrize("lengths_device", ["cuda", "cpu"])
@pytest.mark.parametrize("seed", [None, 3])
def test_the_host_never_waits(lengths_device, seed, gpu_target):
    qkv, starts = randn(256, 3, 2, 64, device="cuda"), torch.tensor([0, 100, 256], device=lengths_device)
    run = functools.partial(packed_step, qkv, starts, gpu_target.backend, dropout=0.1, seed=seed)
    run()  # loads the kernels and fills the allocator's cache
    torch.cuda.synchronize()

    # PyTorch's debug mode sees only its own waits. A wait of ours would outlast the sleep.
    torch.cuda._sleep(2 * 10**9)
    sleep_over = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not sleep_over.query()


@pytest.mark.backends("hopper")
def test_many_lengths_in_pageable_memory_cause_no_wait_and_may_change_at_once(gpu_target):
    qkv = randn(600_000, 3, 1, 16, device="cuda").detach()
    packs = [torch.arange(0, len(qkv) + 1, length) for length in (2, 3)]  # megabytes, which CUDA would stage

    def attend(starts):
        return clearhead.attention(*qkv.unbind(1), layout="thd", cu_seqlens_q=starts, backend=gpu_target.backend)

    def attend_to_each():
        results = []
        for pack in packs:
            starts = pack.clone()
            results.append(attend(starts))
            starts.zero_()
        return results

    expected = [attend(pack.cuda()) for pack in packs]
    attend_to_each()  # fills the allocator's cache
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    sleep_over = torch.cuda.current_stream().record_event()
    actual = attend_to_each()
    assert not sleep_over.query()
    assert_same(actual, expected)


def test_work_goes_to_the_current_stream(gpu_target):
    qkv, starts = randn(512, 3, 2, 64, device="cuda"), torch.tensor([0, 100, 512], device="cuda")
    expected = packed_step(qkv, starts, gpu_target.backend, deterministic=True)
    late = torch.zeros_like(qkv)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read zeros
        actual = packed_step(late.copy_(qkv.detach()).requires_grad_(), starts, gpu_target.backend, deterministic=True)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 192])
@pytest.mark.backends("hopper", "ampere")
def test_a_step_ends_while_another_kernel_holds_multiprocessors(dim, deterministic, gpu_target):
    pytest.importorskip("triton")
    from busy_gpu import holding_multiprocessors

    qkv, starts = randn(8192, 3, 8, dim, device="cuda"), torch.tensor([0, 3000, 8192], device="cuda")
    run = functools.partial(packed_step, qkv, starts, gpu_target.backend, deterministic=deterministic)
    expected = run()
    run()  # so that the next needs no cudaMalloc, which may wait for every kernel
    with holding_multiprocessors(16):
        actual = run()
    torch.testing.assert_close(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    q = randn(2, 100, 2, 64, device="cuda:0")
    elsewhere = q.detach().to("cuda:1").requires_grad_()
    attend = functools.partial(clearhead.attention, layout="bshd", deterministic=True)
    actual = step(lambda q: attend(q, q, q), elsewhere)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(actual, step(lambda q: attend(q, q, q), q), check_device=False)
    with pytest.raises(ValueError, match="k is on cuda:1, but q is on cuda:0"):
        attend(q, elsewhere, q)


FRESH_PROCESS = """
import concurrent.futures, threading, torch, clearhead

q = torch.randn(2, 200, 2, 64, dtype=torch.bfloat16, device="cuda")
barrier = threading.Barrier(2)

def first_call(_):
    barrier.wait()
    return clearhead.attention(q, q, q, layout="bshd")

with concurrent.futures.ThreadPoolExecutor(2) as pool:
    outs = list(pool.map(first_call, range(2)))
assert all(torch.equal(out, clearhead.attention(q, q, q, layout="bshd")) for out in outs)
"""


def test_a_fresh_process_takes_first_calls_from_two_threads():
    result = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
