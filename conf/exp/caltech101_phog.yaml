# @package _global_
# The baseline of section 3.5 of the patch paper.
defaults:
  - override /data: caltech101

features: phog
phog: {bins: 10}
pyramid: {levels: 3}
