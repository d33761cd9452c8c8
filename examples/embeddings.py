"""A map over a torchvision backbone's embeddings.

With ``--pretrained`` the backbone downloads its ImageNet weights; without, its weights are random.
"""

import sys

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torchvision.models import resnet18

from som_torch import SOM2d, plot

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
labels = torch.tensor(digits.target)

backbone = resnet18(weights="DEFAULT" if "--pretrained" in sys.argv else None).eval()
backbone.fc = torch.nn.Identity()
with torch.no_grad():
    batches = F.interpolate(images, 32, mode="bilinear").split(256)
    embeddings = torch.cat([backbone((batch - 0.45) / 0.225) for batch in batches])

train, test = slice(1300), slice(1300, None)
som = SOM2d(in_features=512, shape=(16, 16), distance="cosine").fit(embeddings[train])
unit_labels = som.label_units(embeddings[train], labels[train])
accuracy = (som.classify(embeddings[test], unit_labels) == labels[test]).float().mean()
print(f"accuracy of the labeled map on unseen digits: {accuracy:.2f}")

plot.label_map(som, unit_labels)
plt.savefig("embeddings.png")
