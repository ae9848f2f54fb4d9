"""Regenerate the reference in language.md and the settings in training.md: python docs/generate.py"""

import json
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from projdsl.config.schema import Phase, RunConfig
from projdsl.language.registry import KIND_HEADINGS, REGISTRY, Entry

LANGUAGE_PAGE = Path(__file__).with_name("language.md")
TRAINING_PAGE = Path(__file__).with_name("training.md")
REFERENCE_MARKER = "<!-- docs/generate.py writes everything below this line. -->\n"
SETTINGS_START_MARKER = "<!-- docs/generate.py writes the settings below. -->\n"
SETTINGS_END_MARKER = "<!-- End of the generated settings. -->\n"


def format_entry(entry: Entry) -> str:
    members = ", ".join(f"`{name}`" for name in entry.members)
    family = f" Among its names: {members}." if members else ""
    return f"### `{entry.usage}`\n\n{entry.doc}\n\nExample: `{entry.example}`.{family}\n"


def render_language_page() -> str:
    """Return language.md with a section for each built-in entry below its marker."""
    parts = [LANGUAGE_PAGE.read_text(encoding="utf-8").partition(REFERENCE_MARKER)[0] + REFERENCE_MARKER]
    for kind, heading in KIND_HEADINGS.items():
        if entries := [entry for entry in REGISTRY.builtin_entries if entry.kind == kind]:
            parts += [f"## {heading}\n", *map(format_entry, entries)]
    return "\n".join(parts)


def format_default(field: FieldInfo) -> str:
    """Format a default in TOML syntax. The description explains a default that is None or empty."""
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, [], ()) else f"`{json.dumps(default)}`"


def format_description(field: FieldInfo) -> str:
    return (field.description or "").removesuffix(".").replace("|", r"\|")


def format_settings_table(schema: type[BaseModel]) -> str:
    rows = [
        f"| `{name}` | {format_default(field)} | {format_description(field)} |"
        for name, field in schema.model_fields.items()
        if not field.is_required()
    ]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) + "\n"


def render_training_page() -> str:
    """Return training.md with a table of the optional settings of each level between its markers."""
    before, rest = TRAINING_PAGE.read_text(encoding="utf-8").split(SETTINGS_START_MARKER)
    parts = [
        before + SETTINGS_START_MARKER,
        "At the top of the file:\n",
        format_settings_table(RunConfig),
        "In each `[[train]]`:\n",
        format_settings_table(Phase),
        rest[rest.index(SETTINGS_END_MARKER) :],
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    LANGUAGE_PAGE.write_text(render_language_page(), encoding="utf-8")
    TRAINING_PAGE.write_text(render_training_page(), encoding="utf-8")
