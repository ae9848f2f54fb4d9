"""Results on two CPU devices and in two processes, compared with those on one device."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from marks import needs_fresh_process

pytestmark = pytest.mark.slow


def start_worker(device_count, *arguments):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # cached CPU programs deadlock between processes
    command = [sys.executable, Path(__file__).with_name("device_worker.py"), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def collect_results(*processes):
    try:
        outputs = [process.communicate(timeout=250) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors[-3000:]
    return [json.loads(output.splitlines()[-1]) for output, _ in outputs]


@needs_fresh_process
@pytest.mark.timeout(600)
def test_two_devices_and_two_processes_match_one_device():
    one_device, two_devices = collect_results(start_worker(1), start_worker(2))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for result in [two_devices, *collect_results(start_worker(1, port, 0), start_worker(1, port, 1))]:
        assert result["shards"] == 2
        assert result["gathers"] == [0, 0, 0]
        for name, expected in one_device["values"].items():
            np.testing.assert_allclose(result["values"][name], expected, atol=1e-8)
