"""The library in other people's processes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from som_torch import SOM1d, SOM2d


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_library_stays_light_and_runs_without_triton():
    code = """
import sys
sys.modules["triton"] = None
import torch, som_torch
loaded = lambda *names: [name for name in names if name in sys.modules]
print(*loaded("numba", "sklearn", "matplotlib", "torchmetrics", "torchvision"))
threads = torch.get_num_threads()
som = som_torch.SOM1d(4, 64).fit(torch.rand(50_000, 4), epochs=2, freeze=False)
som(torch.rand(5, 4))
print(*loaded("torch._dynamo"), torch.get_num_threads() == threads)
import som_torch.plot, som_torch.sklearn
print(*loaded("pytorch_lightning", "lightning_fabric", "hydra", "lightning_modules"))
"""
    assert python(code) == ["True"]


def test_kernels_run_with_nowhere_to_cache_them():
    code = """
import numba.core.caching, torch, som_torch
numba.core.caching._CacheLocator.ensure_cache_path = lambda self: open("/", "w")
print(som_torch.SOM1d(2, 1).winners(torch.rand(1, 2)).item())
"""
    assert python(code) == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_and_two_threads():
    x = torch.rand(4, 20_000, 16)
    som = SOM1d(16, 100)
    expected = som.winners(x)
    loader = DataLoader(
        x, None, num_workers=2, collate_fn=som.winners, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), expected)
    with ThreadPoolExecutor(2) as pool:
        maps = list(pool.map(lambda _: SOM2d(16, (8, 8)).fit(x, epochs=3).weight, range(4)))
    assert all(torch.equal(weight, maps[0]) for weight in maps)


def test_the_thread_count_and_the_kind_of_threads_change_nothing(monkeypatch):
    x, threads, maps = torch.rand(5000, 200), torch.get_num_threads(), []
    for count, openmp in ((1, True), (3, True), (3, False)):
        if not openmp:
            monkeypatch.setattr("som_torch.kernels.cpu.threads._OPENMP_ADDRESS", 0)
        torch.set_num_threads(count)
        maps.append(SOM2d(200, (20, 20)).fit(x, epochs=2, init=x[:400]).weight)
    torch.set_num_threads(threads)
    assert torch.equal(maps[0], maps[1]) and torch.equal(maps[0], maps[2])
