"""A map as the bottleneck of an auto-encoder: each digit is stored as one place on a grid."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from som_torch import SOM2d, plot

torch.manual_seed(0)
images = torch.tensor(load_digits().data / 16, dtype=torch.float32)

encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8), nn.LayerNorm(8))
som = SOM2d(in_features=8, shape=(10, 10), output="prototype")
decoder = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
model = nn.Sequential(encoder, som, decoder)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

for _ in range(1200):
    batch = images[torch.randint(len(images), (128,))]
    codes = encoder(batch)
    # The map learns inside its own forward; the loss trains the layers around it.
    loss = 0.05 * som.commitment_loss(codes) + F.mse_loss(decoder(som(codes)), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    explained = 1 - F.mse_loss(model.eval()(images), images) / images.var(0).mean()
    plot.tiles(decoder(som.weight).view(-1, 1, 8, 8), columns=10)
print(f"share of the variance that 100 codes explain: {explained:.2f}")
plt.savefig("bottleneck.png")
