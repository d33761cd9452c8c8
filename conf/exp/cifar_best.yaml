# @package _global_
# cifar_fast with larger maps, and shifts at test time. Its features take 13.5 GB on disk.
defaults:
  - cifar_fast

som: {units: [32, 32], patches: 200000}
stack:
  lower: {som: {units: [16, 16]}}
  components: 96
  upper: {som: {units: [64, 96], patches: 300000}, pyramid: {grid: [3, 2, 1]}}
views:
  test: [[0, 0, 0], [1, 0, 0], [0, 1, 1], [1, 1, -1], [0, -1, -1], [1, -1, 1]]
svm: {C: 0.000148, tolerance: 0.01} # the C that cifar_fast chose, scaled by the feature count
