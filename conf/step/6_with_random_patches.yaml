# @package _global_
defaults: [6_second_level, _self_]

som: {control: random}
