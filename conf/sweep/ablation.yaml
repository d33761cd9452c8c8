# @package _global_
# What each step of cifar_fast adds, and what the map adds over k-means and random patches.
defaults:
  - override /data: cifar10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +step: glob(*)
