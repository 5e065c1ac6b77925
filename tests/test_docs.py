import re
from pathlib import Path

import pytest

from dpshift.studies import config
from dpshift.studies.registry import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_a_page_s_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL):
        exec(compile(example, name, "exec"), namespace)
    assert "dpshift" in namespace


@pytest.mark.parametrize("study", STUDIES)
def test_every_setting_is_documented(study):
    names = config.flatten(config.default_config(study))
    manual = "".join(
        PAGES[f"{p}.md"]
        for p in ("studies", "robustness", "own-data", "datasets", "margin-experiments")
    )
    assert not [name for name in names if f"{name.rpartition('.')[2]}`" not in manual]
