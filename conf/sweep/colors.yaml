# @package _global_
# Section 3.1: pyramids of RGB histograms.
defaults:
  - override /data: cifar10

features: colors
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      colors.bins: 2,4,8
      pyramid.levels: 1,2
