"""The manual's examples run and its links resolve. A block marked `py` is a fragment."""

import re
import runpy
from pathlib import Path

import pytest

from projdsl.language.registry import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_python_blocks(page)], ids=lambda page: page.name
)
def test_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    if page.name in ("coming-from.md", "models.md", "tutorial.md"):
        pytest.importorskip("netket", minversion="3.23")  # they use its newer names
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(extract_python_blocks(page)), encoding="utf-8")
    with REGISTRY.isolate_user_entries():
        assert "projdsl" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", read_page(page), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
