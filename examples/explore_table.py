"""Explore a table: fit a hexagonal map to the wine data, cluster it and draw it."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from som_torch import SOM2d, plot

wine = load_wine()
x, cultivars = scale(wine.data), wine.target_names[wine.target]

som = SOM2d(in_features=13, shape=(7, 9), hexagonal=True).fit(x)
clusters = som.cluster(3, x)
agreement = adjusted_rand_score(cultivars, som.classify(x, clusters))
print(f"quantization error {som.quantization_error(x):.2f}")
print(f"topographic error {som.topographic_error(x):.2f}")
print(f"agreement of three clusters with the cultivars: {agreement:.2f}")

figure, axes = plt.subplots(2, 3, figsize=(13, 6.5), layout="constrained")
plot.u_matrix(som, axes[0, 0])
plot.hits(som, x, axes[0, 1])
plot.label_map(som, som.label_units(x, cultivars), axes[0, 2])
plot.component_planes(som, wine.feature_names, features=[0, 6], axes=axes[1, :2])
plot.training_curve(som, axes[1, 2])
figure.savefig("wine.png")
