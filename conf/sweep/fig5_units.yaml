# @package _global_
# Figure 5: the number of units, by levels.
defaults:
  - override /data: cifar10

patch: {size: 6, gray: true}
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      som.units: 64,128,256,512,1024
      pyramid.levels: 1,2
