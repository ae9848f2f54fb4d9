"""Two real processes on loopback."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from marks import needs_fresh_process

import projdsl

pytestmark = pytest.mark.slow

WORKER = """
import json, sys
import jax

port, rank, out = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")  # two processes cannot join on one GPU
jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")

import projdsl

renames = []
sys.addaudithook(lambda event, args: event == "os.rename" and out in str(args[1]) and renames.append(args))
system = {"lattice": "chain(6)", "hilbert": "spins(1/2)", "hamiltonian": "ising(h=1)"}
phase = {"model": "rbm", "projector": "translate(k=0)", "steps": 40, "samples": 128, "measure_samples": 1024}
result = projdsl.run({"system": system, "train": [phase], "pictures": False}, out, quiet=True)
print(json.dumps({"energy": result["phases"][0]["energy"], "writes": len(renames)}))
"""


@needs_fresh_process
def test_two_processes_train_and_only_the_first_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    commands = [[sys.executable, "-c", WORKER, str(port), str(rank), str(tmp_path)] for rank in (0, 1)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (json.loads(w.communicate(timeout=200)[0].splitlines()[-1]) for w in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first["writes"] > 0 and second["writes"] == 0
    saved = json.loads((tmp_path / "result.json").read_text())["phases"][0]
    assert first["energy"] == second["energy"] == saved["energy"]
    ground_energy = np.linalg.eigvalsh(projdsl.load_system(tmp_path).hamiltonian.to_dense())[0]
    assert saved["energy"] == pytest.approx(ground_energy, rel=0.01)
