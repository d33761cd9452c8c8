# @package _global_
# Figure 8: the size of color, normalized patches.
defaults:
  - override /data: cifar10

patch: {normalize: true}
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patch.size: 2,4,6,8
      som.units: 64,128
      pyramid.levels: 1,2
