"""The manual's code samples run, and its links and its lists of names are whole."""

import re
import runpy
from pathlib import Path

import pytest

import callboard
from callboard.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(SAMPLE.findall(page.read_text()), 1)
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample.py").write_text(SAMPLES[name])
    defined = runpy.run_path("sample.py", run_name="__main__")
    assert not [key for key in defined if key.startswith("test_")], "it would never be called"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_option_setting_and_public_name_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in PAGES)
    names = [*callboard.Options.__annotations__, *Settings.__annotations__, *callboard.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
    assert [page.name for page in PAGES[1:] if page.name not in PAGES[0].read_text()] == []
