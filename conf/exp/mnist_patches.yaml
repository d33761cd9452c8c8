# @package _global_
# Patch features for small gray images.
defaults:
  - override /data: mnist

patch: {size: 7, normalize: true, eps: 0.01, clip: false, whiten: 1.0}
som:
  units: [16, 32]
  rule: batch
  epochs: 10
  sigma: [4.0, 0.15]
  patches: 100000
  distance: cosine
  output: threshold
  threshold: 0.75
pyramid: {reduce: mean, grid: [11, 5, 2]}
