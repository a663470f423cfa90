"""Small cases that reach each kind of kernel. The sanitizer marker selects them and the bad lengths:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=clearhead \
        python -m pytest tests/python -m sanitizer --backend hopper

Without the cache each tensor is an allocation of its own, so the sanitizer sees an overrun.
"""

import pytest
import torch
from cases import Case, assert_accurate, named, run
from drawn_masks import Pattern

from clearhead import Mask
from clearhead._verify.accuracy import Call

PACKED = Case(pack=(130, 0, 1, 70), causal=True, heads=2, kv_heads=1)
PADDED = Case(batch=2, queries=70, keys=135, lengths_q=(70, 9), lengths_kv=(100, 135))

TOP_K = Pattern("indices", "scattered", entries=50)


def on_cpu(x):
    if isinstance(x, Mask):
        return x.to("cpu")
    return x.detach().cpu().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x


@pytest.mark.sanitizer
@named(
    {
        "dense-d64": Case(queries=257, heads=1),
        "dense-d128": Case(queries=257, heads=1, dim=128, causal=True, dtype=torch.float16),
        "packed-d64": PACKED.but(dropout=0.1, lengths_q=(129, 0, 1, 3), tail=3),
        "packed-d128": PACKED.but(dim=128, dropout=0.1, grad_lse=True),
        "packed-d256": PACKED.but(dim=256, window=(40, 0), sinks=torch.float32, max_logit=True),
        "packed-d16": PACKED.but(dim=16, pack=(330, 0, 1, 70)),
        "packed-d72": PACKED.but(dim=72, pack=(330, 0, 1, 70), dropout=0.1),
        "dense-d96": Case(queries=257, heads=1, dim=96, value_dim=88),
        "packed-d152": PACKED.but(dim=152),
        "dense-d192": Case(queries=257, heads=1, dim=192, causal=True),
        "some-heads-saved": Case(queries=70, keys=2500, heads=3, kv_heads=1, dim=256),
        "followed": Case(queries=520, heads=28, kv_heads=14, dim=136, value_dim=8, causal=True),
        "overlapped": Case(pack=(390, 0, 130, 1, 260), heads=37, dim=72, causal=True),
        "deterministic-d192-v128": PACKED.but(dim=192, value_dim=128, deterministic=True),
        "softcap-alibi-d40": PADDED.but(dim=40, softcap=5.0, alibi="bh", chunk=50),
        "mask-bias": PADDED.but(dim=128, mask="b1qk", bias="1hqk", dropout=0.1),
        "copies": PADDED.but(dim=33, memory="offset1", grad_memory="every_other"),
        "one-token": Case(batch=150, queries=1, dim=128),
        "decoding": Case(batch=2, queries=1, keys=2100, lengths_kv=(2100, 77), dim=128, kv_heads=1),
        "fp32": PACKED.but(dtype=torch.float32),
        "d512": PACKED.but(dim=512),
        "d512-v264-general": PADDED.but(dim=512, value_dim=264, mask="b1qk", bias="1hqk", dropout=0.1),
        "gathered": Case(pack=(30, 0, 1), pack_kv=(130, 5, 70), heads=70, kv_heads=1, dim=328, mask=TOP_K),
        "ranges-packed": PACKED.but(dim=128, dropout=0.1, tail=3, mask=Pattern("ranges", "scattered", "1h", entries=4)),
        "ranges-documents": Case(queries=400, heads=1, causal=True, mask=Pattern("ranges")),
        "odd-blocks": PADDED.but(dim=256, mask=Pattern("indices", "scattered", "b1", entries=3, block=(50, 24))),
        "top-k": PACKED.but(index_dtype=torch.int64, mask=Pattern("indices", "scattered", entries=33)),
        "patterns": PADDED.but(deterministic=True, bias="1hqk", mask=Pattern("function", "scattered", "bh")),
    }
)
def test_small_case(case, gpu_target):
    call = case.build(gpu_target.device)
    results = {name: x.cpu() for name, x in run(call, gpu_target).items()}
    # The oracle stays on the CPU, where the sanitizer does not slow it.
    q, k, v, grad_out, grad_lse = map(on_cpu, (call.q, call.k, call.v, call.grad_out, call.grad_lse))
    keywords = {name: on_cpu(x) for name, x in call.keywords.items()}
    assert_accurate(Call(q, k, v, keywords, grad_out, grad_lse), results, case)
