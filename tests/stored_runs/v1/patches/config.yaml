pipeline: patches
seed: 0
resume: null
data:
  name: digits
  path: stripes.npz
  root: ~/.cache/som_torch
  unlabeled: null
  size: null
  train_size: null
  test_size: null
  test_fraction: 0.25
  validation: 0.1
  seed: 0
features: som
patch:
  size: 3
  stride: 1
  gray: false
  normalize: true
  eps: 0.0
  clip: true
  whiten: null
som:
  units: 8
  rule: online
  epochs: null
  sigma: null
  patches: 200000
  distance: euclidean
  output: winner
  threshold: 0.25
  temperature: 1.0
  control: none
  from_run: null
pyramid:
  levels: 2
  group: 1
  reduce: share
  grid: null
stack: null
icon:
  size: 8
  gray: false
phog:
  bins: 10
  gray: false
colors:
  bins: 4
views:
  train:
  - - 0
    - 0
    - 0
  test:
  - - 0
    - 0
    - 0
svm:
  loss: squared_hinge
  C: null
  subsets: 1
  power: 0.5
  tolerance: 0.0005
corruption:
  method: som
  grid: 7
  threshold: 0.0
  rate: 0.3
autoencoder:
  widths:
  - 1000
  - 1000
  - 1000
  activation: relu
  loss: cross_entropy
  tied: true
  upper_rates:
  - 0.2
  - 0.3
  matmul_precision: medium
pretrain:
  epochs: 10
  batch_size: 256
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.0
  schedule: cycle
softmax:
  epochs: 5
  batch_size: 256
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.0
  schedule: cycle
finetune:
  epochs: 40
  batch_size: 256
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.05
  schedule: cycle
  input_dropout: 0.3
  dropout: 0.0
  label_smoothing: 0.1
  adversarial: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: null
  enable_progress_bar: false
