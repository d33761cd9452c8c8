# @package _global_
# The paper's loss, rates and epochs. It gives no batch size, and no rate for the softmax alone.
defaults:
  - mnist

autoencoder: {activation: sigmoid, loss: squared_error}
pretrain: {epochs: 12, batch_size: 20, optimizer: sgd, lr: 0.1, schedule: constant}
softmax: {epochs: 20, batch_size: 20, optimizer: sgd, lr: 0.1, schedule: constant}
finetune:
  epochs: 20
  batch_size: 20
  optimizer: sgd
  lr: 0.3
  weight_decay: 0.0
  schedule: constant
  input_dropout: 0.0
  dropout: 0.0
  label_smoothing: 0.0
  adversarial: 0.0
