# @package _global_
# Whitened patches, two-signed threshold codes, overlapping windows and a second level of maps.
defaults:
  - override /data: cifar10

patch: {size: 6, normalize: true, eps: 0.000154, clip: false, whiten: 0.02} # eps is 10 / 255^2
som:
  units: [16, 32]
  rule: batch
  epochs: 10
  sigma: [4.0, 0.15]
  patches: 100000
  distance: cosine
  output: threshold
  threshold: 0.75
pyramid: {reduce: mean, grid: [9, 5, 2]}
stack: # each level lists only what differs from the settings above
  lower:
    patch: {size: 4}
    som: {units: [8, 16]}
    pyramid: {grid: [14, 2, 1]}
  components: 64 # the lower map's responses are reduced to these by PCA whitening
  eps: 1.0
  upper:
    patch: {size: 2, whiten: 0.3}
    som: {units: [32, 32], threshold: 0.1}
    pyramid: {grid: [3, 2, 1]}
views:
  train: [[0, 0, 0], [1, 0, 0]]
  test: [[0, 0, 0], [1, 0, 0]]
svm: {tolerance: 0.005}
