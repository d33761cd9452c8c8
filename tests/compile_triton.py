"""Compiles what the CUDA back end would launch, with no GPU, and prints each kernel's needs.

`test_triton_compiles.py` runs this in a process of its own, where the interpreter is off.
"""

import json
import math
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from som_torch import Grid
from som_torch.kernels.cuda import online, patches, search
from som_torch.neighborhood import NEIGHBORHOODS


class AbsentGPU:
    """As much of a driver as Triton's own argument binding and compiler ask for."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(kernel, programs, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
    needs = {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}
    print(json.dumps({"name": compiled.name, "P": constants.get("P", 2), **needs}), flush=True)


def main():
    assert not triton.knobs.runtime.interpret
    driver.set_active(AbsentGPU())
    online.launch = patches.launch = search.launch = compile_only
    x, weight = torch.rand(100, 48), torch.rand(128, 48)
    search.nearest(x, weight, 2, False, False)
    search.nearest(x.double(), weight.double(), math.inf, True, True)

    for grid, features, dtype, angular in (
        (Grid((7, 7)), 2, torch.float32, False),
        (Grid((1024,)), 48, torch.float64, True),
    ):
        positions, rate = grid.positions(x.device).to(dtype), torch.rand(5, dtype=dtype)
        maps, samples = (torch.rand(1, n, features, dtype=dtype) for n in (grid.units, 5))
        rule = grid.period, NEIGHBORHOODS["gaussian"], 2, False, angular, None
        online.scan(maps, samples, rate, rate, positions, *rule)

    def window(side, norm, projection):
        cells = torch.arange(29).expand(2, 29) * side // 29
        return (
            torch.rand(2, 3, 32, 32),
            cells,
            cells,
            side,
            weight,
            [4, 4],
            [1, 1],
            norm,
            x[0],
            projection,
        )

    patches.patch_counts(*window(1, [0.0, 0.5, 0.0, 1.0], None))
    patches.patch_codes(*window(2, [0.1, 0.0, -math.inf, math.inf], None), "threshold", 0.25, False)
    patches.patch_codes(*window(2, [], x[:48]), "soft", 1.0, True)
    patches.patch_codes(*window(2, [], None), "triangle", 1.0, False)


if __name__ == "__main__":
    main()
