import os

# Test workers share the cores, and spinning OpenMP threads would starve each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

# Before anything imports Triton. With a GPU the kernels run there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["MPLBACKEND"] = "Agg"

import pytest
from hypothesis import HealthCheck, settings

from som_torch import force_backend

settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    """Forces each back end in turn, and gives the device for its tensors."""
    if request.param == "cuda":
        pytest.importorskip("triton")
    with force_backend(request.param):
        yield torch.device(
            "cuda" if request.param == "cuda" and torch.cuda.is_available() else "cpu"
        )
