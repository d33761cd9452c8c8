# @package _global_
# The last row of sweep/ablation.yaml. Each earlier step takes one thing away from the next.
defaults:
  - /exp/cifar_fast
