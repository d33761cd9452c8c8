# @package _global_
# Section 3.5 of the patch paper.
defaults:
  - override /data: caltech101

patch: {size: 4}
som: {units: 1024}
pyramid: {levels: 2}
