"""Small training steps, for tests that compare one way of running attention with another."""

import torch

import clearhead

SIZE = 64


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def step(function, *inputs):
    """The results, then the gradient of each input that wants one, for fixed upstream gradients."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    tracked = [result for result in results if result.requires_grad]
    upstream = [torch.arange(r.numel(), device=r.device).sin().view(r.shape).to(r.dtype) for r in tracked]
    gradients = torch.autograd.grad(tracked, [x for x in inputs if x.requires_grad], upstream)
    return [*(result.detach() for result in results), *gradients]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def mask_probe(device):
    """A v under which uniform attention's output is nonzero exactly where dropout keeps a score."""
    return torch.eye(SIZE, dtype=torch.bfloat16, device=device).repeat(2, 2, 1, 1).requires_grad_()


def uniform_attention(v, **options):
    q = torch.zeros_like(v)
    return clearhead.attention(q, q, v, layout="bhsd", **{"dropout": 0.3, **options})


def masks_of_step(function, v):
    """The masks that the forward and the backward of `function(mask_probe())` used."""
    out = function(v)
    (grad_v,) = torch.autograd.grad(out, v, v.detach())
    return out != 0, grad_v.mT != 0


def assert_fresh_and_consistent(steps):
    """Each step's backward used its forward's mask, and no two steps had the same."""
    for index, (forward, backward) in enumerate(steps):
        assert torch.equal(forward, backward)
        assert 0.67 < forward.float().mean() < 0.73
        assert not any(torch.equal(forward, earlier) for earlier, _ in steps[:index])
