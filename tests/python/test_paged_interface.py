"""What a paged call refuses, and how it meets the rest of the library."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from commands import command, python
from paged import Paged
from test_capture import watch  # noqa: F401
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.export import Dim
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import clearhead
import clearhead.parallel
from clearhead._call.arguments import arguments_of
from clearhead._call.table import FORWARD
from clearhead._capture.file import CaptureFile
from clearhead.cli import pieces

CASE = Paged(queries=(3, 1), keys=(40, 9), layout="bshd", dim=16, return_lse=False)


def arguments(case=CASE, **changes):
    call = case.build("cpu")
    given = {"q": call.q, "k": call.k, "v": call.v, **call.keywords}
    return given | {name: change(given[name]) if callable(change) else change for name, change in changes.items()}


@pytest.mark.parametrize("function", [clearhead.attention, clearhead.explain])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths_kv": None}, "page_table is given without lengths_kv"),
        ({"lengths_kv": lambda x: x[:1]}, r"lengths_kv has shape \[1\], but there are 2 sequences"),
        ({"cu_seqlens_kv": torch.tensor([0, 40, 49]), "lengths_kv": None}, "cu_seqlens_kv is given"),
        ({"page_table": lambda x: x.float()}, "page_table has dtype float32"),
        ({"page_table": lambda x: x[0]}, r"page_table has shape \[4\].* \[2, most pages\]"),
        ({"page_table": lambda x: x[:1]}, r"page_table has shape \[1, 4\], but there are 2 sequences"),
        ({"page_table": lambda x: x[:, :2]}, r"lengths_kv\[0\] is 40, .* room for 32 tokens in its row of page_table"),
        ({"page_table": lambda x: x[:, :1].expand(2, 2**26)}, "makes room for more than"),
        ({"k": lambda x: x[0]}, r"k has shape \[16, 1, 16\], but page_table is given"),
        ({"k": lambda x: x[:, :0], "v": lambda x: x[:, :0]}, "page size of at least 1"),
        ({"v": lambda x: x[1:]}, "v has 5 pages, but k has 6"),
        ({"v": lambda x: x[:, :8]}, "v has 8 positions, but k has 16.*a cache is"),
        ({"mask": torch.ones(3, 64, dtype=torch.bool)}, "mask is given beside page_table"),
        ({"bias": torch.zeros(3, 64)}, "bias is given beside page_table"),
        ({"dropout": 0.1}, "dropout is 0.1 beside page_table"),
        ({"q": lambda x: x.requires_grad_()}, "q requires a gradient, but page_table is given"),
        ({"v": lambda x: x.requires_grad_()}, "v requires a gradient, but page_table is given"),
        ({"sinks": torch.zeros(4, requires_grad=True)}, "sinks requires a gradient, but page_table is given"),
    ],
)
def test_errors_name_the_argument(function, changes, message):
    with pytest.raises(ValueError, match=message):
        function(**arguments(**changes))


def test_packed_queries_take_no_starts_for_the_keys():
    with pytest.raises(ValueError, match="cu_seqlens_kv is given beside page_table"):
        clearhead.attention(**arguments(CASE.but(layout="thd"), cu_seqlens_kv=torch.tensor([0, 40, 49])))


def test_tangents_and_transforms_are_right_or_refused():
    given = arguments(CASE.but(dtype=torch.float32))
    q = given.pop("q")

    def attend(q):
        return clearhead.attention(q, **given)

    for derivative in (torch.func.grad(lambda q: attend(q).sum()), lambda q: torch.func.jvp(attend, (q,), (q,))):
        with pytest.raises(ValueError, match="page_table"):
            derivative(q)
    torch.testing.assert_close(torch.vmap(attend)(torch.stack([q, -q])), torch.stack([attend(q), attend(-q)]))


def test_parameters_may_generate_without_a_graph():
    given = arguments(q=lambda x: x.requires_grad_(), sinks=torch.zeros(4, requires_grad=True))
    with torch.no_grad():
        assert not clearhead.attention(**given).requires_grad
        assert not clearhead.explain(**given).kernels["backward"]


def test_an_autograd_functions_forward_may_generate():
    class Generate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return clearhead.attention(**arguments(q=q))

    given = arguments()
    assert torch.equal(Generate.apply(given["q"].clone().requires_grad_()), clearhead.attention(**given))


def test_an_empty_batch():
    given = arguments(**dict.fromkeys(("q", "page_table", "lengths_q", "lengths_kv"), lambda x: x[:0]))
    assert clearhead.attention(**given).shape == (0, 3, 4, 16)


PACKED = CASE.but(layout="thd", kv_heads=2, return_lse=True, spare_entries=2)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, cu_seqlens_q, lengths_kv, page_table):
        places = {"cu_seqlens_q": cu_seqlens_q, "lengths_kv": lengths_kv, "page_table": page_table}
        return clearhead.attention(q, k, v, layout="thd", causal=True, return_lse=True, **places)


def inputs_of(case, device):
    call = case.build(device)
    return (call.q, call.k, call.v, *(call.keywords[name] for name in ("cu_seqlens_q", "lengths_kv", "page_table")))


OTHER = PACKED.but(queries=(2, 7, 1), keys=(100, 7, 33), seed=1)


def test_one_compiled_graph_serves_other_batches_and_caches(device):
    torch.compiler.reset()
    compiled, first = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True), OTHER.but(heads=6)
    second = first.but(queries=(1, 1, 1, 40, 2), keys=(300, 1, 0, 41, 2))
    torch.testing.assert_close(compiled(*inputs_of(first, device)), Layer()(*inputs_of(first, device)))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*inputs_of(second, device)), Layer()(*inputs_of(second, device)))


def test_an_exported_program_reads_its_table_and_refuses_gradients(device, tmp_path):
    inputs = inputs_of(OTHER, device)
    shapes = [{0: Dim.AUTO}] * 5 + [{0: Dim.AUTO, 1: Dim.AUTO}]
    torch.export.save(torch.export.export(Layer(), inputs, dynamic_shapes=shapes), tmp_path / "paged.pt2")
    program, (q, *rest) = torch.export.load(tmp_path / "paged.pt2").module(), inputs_of(PACKED, device)
    torch.testing.assert_close(program(q, *rest), Layer()(q, *rest))
    with pytest.raises(ValueError, match="q requires a gradient, but page_table is given"):
        program(q.requires_grad_(), *rest)


@pytest.mark.parametrize("layout", ["thd", "bhsd"])
@pytest.mark.parametrize("training", [False, True])
def test_traced_shapes_are_the_real_ones(layout, training):
    given = arguments(CASE.but(layout=layout, value_dim=24))
    by_name = arguments_of(*map(given.pop, "qkv"), given) | {"training": training}
    torch.library.opcheck(FORWARD.overload, FORWARD.values_in(by_name), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(("layout", "scores"), [("thd", 3 * 40 + 9), ("bshd", 3 * 49)])
def test_flops_follow_the_lengths(layout, scores):
    with FlopCounterMode(display=False) as counter:
        clearhead.attention(**arguments(CASE.but(layout=layout)))
    assert counter.get_total_flops() == 2 * 4 * scores * (16 + 16)


def test_a_capture_ignores_unused_slots_and_replays(watch, device, monkeypatch):  # noqa: F811
    call = PACKED.build(device)
    call.run()
    call.k[call.keywords["page_table"][1, 0], 8] = torch.nan
    assert call.run()["out"].isnan().any()
    assert watch() == []

    call = PACKED.build(device)
    with monkeypatch.context() as patch:
        patch.setattr("clearhead._capture.recorder.results_with_nan", lambda _: ["out"])
        call.run()
    (path,) = watch()
    assert CaptureFile(path).tensors["page_table"].values == call.keywords["page_table"].flatten().tolist()
    outcome = command("replay", path, "--json")
    assert outcome.code == 0
    assert [sorted(x["errors"]) for x in outcome.report["backends"].values()] == [["lse", "out"]]


def test_replay_names_a_page_outside_the_cache(watch, device):  # noqa: F811
    call = PACKED.build(device)
    call.keywords["page_table"][0, 2] = 77
    with pytest.raises(ValueError, match="is 77") if device == "cpu" else contextlib.nullcontext():
        call.run()
    outcome = command("replay", *watch())
    assert outcome.code == 1
    assert "Cause: page_table[0, 2] is 77" in outcome.out


@pytest.mark.parametrize("layout", ["thd", "sbhd"])
def test_the_oracle_gives_the_same_answer_in_pieces(layout):
    call = OTHER.but(layout=layout, sinks=torch.float32, alibi="bh", window=(20, 0)).build("cpu")
    whole, joined = call.expected(), pieces.expected(call, most_scores=50)
    torch.testing.assert_close(joined.exact, whole.exact)


def test_the_summary_and_the_check_of_a_run_take_pages():
    outcome = python(
        "-c",
        "import torch, clearhead\n"
        "from clearhead.compat.flash_attn_3 import flash_attn_with_kvcache\n"
        "clearhead.compat.install(check=True)\n"
        "q, cache = torch.randn(3, 2, 8), torch.randn(2, 4, 16, 2, 8)\n"
        "places = {'page_table': torch.tensor([[2, 0]]), 'cu_seqlens_q': torch.tensor([0, 3])}\n"
        "flash_attn_with_kvcache(q, *cache, cache_seqlens=20, **places)",
    )
    assert "packed, pages of 16, heads 2" in outcome.stdout
    assert "1 right" in outcome.stdout


@pytest.mark.parametrize("queries", ["--lengths 1,130 --kv-lengths 4k,130", "--batch 2 --seq 1 --kv-seq 4k"])
def test_the_explain_command_plans_a_paged_call(queries):
    report = command(
        "explain", *queries.split(), "--heads=4", "--dim=64", "--page-size=16", "--gpu=cpu", "--json"
    ).report
    assert report["shapes"]["k"] == [512, 16, 4, 64]
    assert report["plan"]["kernels"] == {"forward": "cpu", "backward": None}


def test_many_devices_refuse_pages_by_name():
    given = arguments(PACKED)
    with pytest.raises(TypeError, match="page_table"):
        clearhead.parallel.attention(**given, group=None)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (2,))
        given |= {name: DTensor.from_local(given[name], mesh, [Shard(-2)], run_check=False) for name in "qkv"}
        with pytest.raises(ValueError, match="page_table does not go with DTensors"):
            clearhead.attention(**given)
    finally:
        dist.destroy_process_group()
