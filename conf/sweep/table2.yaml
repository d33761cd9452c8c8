# @package _global_
# Table 2 of the auto-encoder paper: all training images.
defaults:
  - /exp/mnist

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      corruption: "{method:mask,rate:0.1},{method:som,grid:7}"
