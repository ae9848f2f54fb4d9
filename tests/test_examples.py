"""The example scripts that run in seconds print the expected results."""

import re
import runpy
from pathlib import Path

import pytest

from projdsl.language.registry import REGISTRY

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_projection_prevents_the_collapse_onto_the_vacuum(capsys):
    runpy.run_path(str(EXAMPLES / "graph_vacuum.py"))
    plain, projected = map(int, re.findall(r"(\d+)% of samples are the vacuum", capsys.readouterr().out))
    assert plain > 80 and projected == 0


def test_the_custom_stage_trains_to_the_ground_state(capsys):
    with REGISTRY.isolate_user_entries():
        runpy.run_path(str(EXAMPLES / "custom_stage.py"))
    energy, exact = map(float, re.search(r"energy: (\S+), exact: (\S+)", capsys.readouterr().out).groups())
    assert energy == pytest.approx(exact, rel=1e-3)
