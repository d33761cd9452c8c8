# @package _global_
defaults: [2_whitening, _self_]

patch: {whiten: null}
