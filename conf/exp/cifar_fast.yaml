# @package _global_
# Whitened patches, two-signed threshold codes, overlapping windows and a second level of maps.
defaults:
  - override /data: cifar10

patch: {size: 6, normalize: true, eps: 0.000154, clip: false, whiten: 0.02} # eps is 10 / 255^2
som:
  units: [32, 32]
  rule: batch
  epochs: 15
  sigma: [4.0, 0.15]
  distance: cosine
  output: threshold
  threshold: 0.75
pyramid: {reduce: mean, grid: [9, 5, 2]}
stack: # each level lists only what differs from the settings above
  lower:
    patch: {size: 4}
    som: {units: [16, 16]}
    pyramid: {grid: [14, 2, 1]}
  components: 64
  eps: 1.0 # of the PCA whitening between the levels
  upper:
    patch: {size: 3, whiten: 1.0}
    som: {units: [16, 32], patches: 100000, threshold: 0.1}
    pyramid: {grid: [6, 4, 1]}
views:
  train: [[0, 0, 0], [1, 0, 0]]
  test: [[0, 0, 0], [1, 0, 0]]
