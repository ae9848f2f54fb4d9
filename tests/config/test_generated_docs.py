"""The generated parts of the manual match the registry and the schema."""

import runpy
from pathlib import Path

import pytest

from projdsl.config.schema import Phase, RunConfig

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["language", "training"])
def test_generated_page_is_current(page):
    expected = runpy.run_path(str(DOCS / "generate.py"))[f"render_{page}_page"]()
    assert (DOCS / f"{page}.md").read_text(encoding="utf-8") == expected, "run: python docs/generate.py"


def test_training_page_has_a_row_for_every_optional_setting():
    text = (DOCS / "training.md").read_text(encoding="utf-8")
    for name, field in [*RunConfig.model_fields.items(), *Phase.model_fields.items()]:
        assert field.is_required() or (f"\n| `{name}` |" in text and field.description[:20] in text), name
