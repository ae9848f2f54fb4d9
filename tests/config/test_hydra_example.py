import runpy
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

EXAMPLE = Path(__file__).parents[2] / "examples" / "hydra"


# The singlet and the triplet of the four-site Heisenberg ring, in Pauli units.
@pytest.mark.parametrize(("sector", "energy"), [("even", -8), ("odd", -4)])
def test_the_example_trains_in_the_sector_that_hydra_composes(sector, energy, capsys):
    with initialize_config_dir(str(EXAMPLE / "conf"), version_base=None):
        config = compose("config", [f"sector={sector}", "sites=4", "steps=40"])
    runpy.run_path(str(EXAMPLE / "train.py"))["main"](config)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(energy, abs=1e-2)
