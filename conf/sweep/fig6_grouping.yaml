# @package _global_
# Figure 6: merging neighboring units, with two controls that have no order.
defaults:
  - override /data: cifar10

patch: {size: 6, gray: true}
som: {units: 1024}
pyramid: {levels: 1}
svm: {subsets: 5}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      som.control: none,shuffled,kmeans
      pyramid.group: 1,2,8,32
