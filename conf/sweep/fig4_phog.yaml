# @package _global_
# Figure 4: PHOG, gray and color, by levels.
defaults:
  - override /data: cifar10

features: phog
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      phog.gray: true,false
      pyramid.levels: 1,2,3
