# @package _global_
# Does SOM corruption vary less between runs than masking?
defaults:
  - override /data: mnist

pipeline: autoencoder
data: {train_size: 10000}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      corruption: mask,som
      seed: 0,1,2,3,4
