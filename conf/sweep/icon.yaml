# @package _global_
# Section 3.1: the pixels of a scaled image.
defaults:
  - override /data: cifar10

features: icon
svm: {subsets: 5, power: 1.0}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      icon.gray: true,false
      icon.size: 1,2,4,8,16,32
