# @package _global_
defaults: [5_square_root, _self_]

svm: {power: 1.0}
