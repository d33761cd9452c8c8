# @package _global_
# The features of cifar_fast, with the finer grid that these centered objects reward.
defaults:
  - cifar_fast
  - override /data: caltech101

som: {units: [16, 16]}
pyramid: {grid: [12, 3, 2]}
stack: null
