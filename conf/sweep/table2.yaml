# @package _global_
# Table 2 of the auto-encoder paper: all training images.
defaults:
  - override /data: mnist

pipeline: autoencoder
data: {validation: 0.02}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      corruption: "{method:mask,rate:0.1},{method:som,grid:7}"
