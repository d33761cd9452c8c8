# @package _global_
defaults: [7_flips, _self_]

views: {train: [[0, 0, 0]], test: [[0, 0, 0]]}
