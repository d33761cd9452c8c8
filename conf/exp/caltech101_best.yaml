# @package _global_
# The features of cifar_fast on finer grids. No flips: most classes face one way.
defaults:
  - cifar_fast
  - override /data: caltech101

som: {units: [16, 16]}
pyramid: {grid: [9, 3, 2]}
stack:
  lower: {pyramid: {grid: [16, 2, 1]}}
  upper: {patch: {size: 3}, som: {units: [32, 32]}, pyramid: {grid: [7, 3, 2]}}
views:
  train: [[0, 0, 0]]
  test: [[0, 0, 0]]
svm: {C: 0.0003, tolerance: 0.005}
