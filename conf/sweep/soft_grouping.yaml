# @package _global_
# One fit, any feature size: merging neighbors on a 2-D map with threshold codes, beside k-means.
defaults:
  - /exp/cifar_fast
  - _self_

som: {units: [16, 16], sigma: [4.0, 0.5]}
stack: null
views: {train: [[0, 0, 0]], test: [[0, 0, 0]]}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      som.control: none,kmeans
      pyramid.group: "[1,1],[2,2],[4,4],[8,8]"
