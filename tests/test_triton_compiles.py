import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_kernels_compile_and_fit_a_consumer_card(capability):
    script = Path(__file__).with_name("compile_triton.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in compiled} == {"_nearest", "_scan", "_count", "_encode"}
    for kernel in compiled:
        assert kernel["shared"] <= 99 * 1024
        assert kernel["tensor_cores"] == (kernel["name"] != "_scan" and kernel["P"] == 2)
