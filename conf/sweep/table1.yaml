# @package _global_
# Table 1 of the auto-encoder paper. Put +exp=mnist_paper before it for the paper's recipe.
defaults:
  - override /data: mnist

pipeline: autoencoder
data: {train_size: 10000}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      corruption: >-
        {method:none},
        {method:mask,rate:0.1},
        {method:mask,rate:0.3},
        {method:mask,rate:0.5},
        {method:mask,rate:0.8},
        {method:som,grid:13},
        {method:som,grid:10},
        {method:som,grid:7},
        {method:som,grid:3}
