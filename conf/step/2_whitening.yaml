# @package _global_
defaults: [3_threshold_codes, _self_]

som: {output: winner, distance: euclidean}
