"""Self-organizing maps for PyTorch.

`som_torch.metrics`, `som_torch.plot` and `som_torch.sklearn` are imported on request.
"""

from som_torch.baselines import PHOG, ColorHistogram, Icon
from som_torch.corruption import MaskCorruption, SOMCorruption
from som_torch.encoder import PatchEncoder
from som_torch.grid import Grid
from som_torch.kernels import force_backend
from som_torch.patches import PatchExtractor, PatchNorm
from som_torch.pooling import GridPool, PowerNorm, PyramidHistogram, PyramidPool, RegionPool
from som_torch.schedule import Schedule
from som_torch.som import SOM, SOM1d, SOM2d
from som_torch.whiten import Whiten

__all__ = [
    "PHOG",
    "SOM",
    "ColorHistogram",
    "Grid",
    "GridPool",
    "Icon",
    "MaskCorruption",
    "PatchEncoder",
    "PatchExtractor",
    "PatchNorm",
    "PowerNorm",
    "PyramidHistogram",
    "PyramidPool",
    "RegionPool",
    "SOM1d",
    "SOM2d",
    "SOMCorruption",
    "Schedule",
    "Whiten",
    "force_backend",
]
