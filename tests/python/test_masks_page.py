"""docs/masks.md draws what its code builds, and the example that it names has the gradients that it claims."""

import re
import runpy
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def picture(mask):
    return "".join(" ".join(".#"[seen] for seen in row) + "\n" for row in mask.to_dense(16, 16)[0, 0].tolist())


def test_each_picture_is_of_the_code_above_it():
    page = (ROOT / "docs" / "masks.md").read_text()
    shared, *patterns = re.split(r"^## ", page, flags=re.MULTILINE)
    assert len(patterns) > 10
    for section in patterns:
        names = {}
        for code in re.findall(r"```python\n(.*?)```", shared + section, re.DOTALL):
            exec(code, names)
        assert re.findall(r"```text\n(.*?)```", section, re.DOTALL) == [picture(names["mask"])], section


def test_shared_prompts_give_the_gradients_of_the_unshared_batch(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(ROOT / "examples" / "shared_prompts.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert float(re.search(r"difference of a gradient: (\S+)", said)[1]) < 1e-4
    assert all(3 * int(ours) < int(usual) for ours, usual in re.findall(r"(\d+) tokens in place of (\d+)", said))
    assert re.search(r"step 3: .*Unshared: [\d.]+ ms. Shared: [\d.]+ ms", said, re.DOTALL)
