# @package _global_
# Figure 7: color and normalization. The color runs also draw figure 9.
defaults:
  - override /data: cifar10

patch: {size: 6}
som: {units: 64}
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patch.gray: true,false
      patch.normalize: false,true
      pyramid.levels: 1,2
