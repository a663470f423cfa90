"""Every keyword of `attention` reaches its row of the argument table, on both call paths."""

import inspect

import pytest
import torch
from steps import assert_same
from witness import Witness

import clearhead
from clearhead._call import table
from clearhead._call.arguments import arguments_of, keywords_of, translate

PARAMETERS = inspect.signature(clearhead.attention).parameters
TRANSLATED = {"window": ("window_left", "window_right"), "return_max_logit": ("with_max_logit",), "return_lse": ()}

# As c20a8ce's exported programs give them.
FIRST_RELEASE = """
q k v bias sinks cu_seqlens_q cu_seqlens_kv lengths_q lengths_kv mask alibi_slopes seed layout causal window_left
window_right chunk align scale softcap dropout head_offset sequence_offset deterministic backend with_max_logit
placements policy max_seqlen_hint spare_multiprocessors training compiled
"""


def test_released_rows_keep_their_names_and_places():
    assert list(table.FORWARD.names[:32]) == FIRST_RELEASE.split()
    for operator in (table.FORWARD, table.BACKWARD, table.EXPLAIN):
        assert list(operator.names) == [argument.name for argument in operator.overload._schema.arguments]


def test_the_signature_and_the_table_have_the_same_arguments_and_defaults():
    rows = {row for name in PARAMETERS for row in TRANSLATED.get(name, (name,))}
    rows |= {name for name in table.DEFAULTS if name.startswith("mask_")}
    assert rows | {"placements", "spare_multiprocessors", "training", "compiled", "values_are_keys"} == set(
        table.DEFAULTS
    )
    defaults = {name: x.default for name, x in PARAMETERS.items() if x.default is not x.empty}
    assert translate(defaults) == table.DEFAULTS


class Marker:
    def __repr__(self):
        return "marker"


@pytest.mark.parametrize("name", PARAMETERS)
def test_no_keyword_is_ignored_or_taken_for_another(name):
    q = torch.zeros(1, 4, 1, 8)
    with pytest.raises(TypeError, match=f"^clearhead: {name} is marker"):
        clearhead.attention(**{"q": q, "k": q, "v": q, "layout": "bshd", name: Marker()})


def examples():
    options = {"causal": True, "window": (5, 2), "chunk": 7, "align": "top_left", "scale": 0.3, "softcap": 2.0}
    options |= {"dropout": 0.25, "seed": torch.tensor([4]), "head_offset": 3, "sequence_offset": 11}
    options |= {"deterministic": True, "backend": "reference", "max_seqlen_hint": 9, "alibi_slopes": torch.rand(2)}
    options |= {"lengths_q": torch.tensor([8, 3]), "lengths_kv": torch.tensor([6, 4])}
    starts = {"cu_seqlens_q": torch.tensor([0, 8, 14]), "cu_seqlens_kv": torch.tensor([0, 7, 12])}
    yield (14, 2, 8), options | starts | {"layout": "thd"}
    yield (2, 9, 2, 8), options | {"layout": "bshd", "mask": torch.rand(9, 9) < 0.8}


@pytest.mark.parametrize(("shape", "options"), list(examples()), ids=["packed", "dense"])
def test_both_paths_get_the_same_values(shape, options):
    q, k, v = torch.randn(3, *shape)
    with Witness() as witness:
        general = clearhead.attention(q, k, v, **options)
    (seen,) = map(vars, witness.forwards)
    seen["window"] = seen["window_left"], seen["window_right"]
    assert [name for name, value in options.items() if not (seen[name] is value or seen[name] == value)] == []
    assert_same(clearhead.attention(q, k, v, **options), general)

    arguments = arguments_of(q, k, v, options)
    again = arguments_of(q, k, v, keywords_of(arguments))
    assert all(again[name] == arguments[name] for name in table.names_with("option"))
