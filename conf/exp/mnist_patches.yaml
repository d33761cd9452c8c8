# @package _global_
# One level of the features of cifar_fast, for small gray images. No flips: they change a digit.
defaults:
  - cifar_fast
  - override /data: mnist

patch: {size: 7, eps: 0.01, whiten: 1.0}
som: {units: [16, 32], threshold: 0.5}
pyramid: {grid: [11, 5, 2]}
stack: null
views:
  train: [[0, 0, 0], [0, 1, 1], [0, -1, -1]]
  test: [[0, 0, 0], [0, 1, 1], [0, -1, -1], [0, 1, -1], [0, -1, 1]]
svm: {C: 0.0002, tolerance: 0.02}
