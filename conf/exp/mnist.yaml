# @package _global_
# Our recipe for the auto-encoder paper's network: config.yaml's, with adversarial fine-tuning.
defaults:
  - override /data: mnist

pipeline: autoencoder
data: {validation: 0.02}
finetune: {epochs: 30, input_dropout: 0.1, adversarial: 1.5}
