# @package _global_
# The patch paper's best setting.
defaults:
  - override /data: cifar10

patch: {size: 4, normalize: true}
som: {units: 128}
pyramid: {levels: 2}
