# @package _global_
defaults: [4_overlapping_windows, _self_]

pyramid: {grid: null}
