# @package _global_
# Our recipe for the auto-encoder paper's network; its numbers are the defaults in config.yaml.
defaults:
  - override /data: mnist

pipeline: autoencoder
data: {validation: 0.02}
