# The defaults are the offline job on scikit-learn's digits. `+exp=NAME` picks another.
defaults:
  - _self_
  - data: digits
  - corruption: som
  - override hydra/job_logging: disabled

pipeline: patches # or autoencoder
seed: 0
resume: null # a run folder to continue

data:
  name: digits
  path: null # an .npz file or a folder of class folders, in place of the named set
  root: ~/.cache/som_torch # where downloads are kept
  unlabeled: null # more images for the maps: a folder, .npy or .npz
  size: null # scale images to fit a square of this side
  train_size: null # a count
  test_size: null
  test_fraction: 0.25 # used when the data has no test split
  validation: 0.1 # the share of the training images to make choices on
  seed: 0 # for the splits, so that `seed` varies the training alone

# pipeline=patches
features: som # or a baseline: icon, phog, colors
patch:
  size: 8
  stride: 1
  gray: false
  normalize: false
  eps: 0.0 # added to a patch's variance
  clip: true # add 0.5 and clip to 0..1, as in the paper
  whiten: null # the epsilon of a ZCA whitening
som:
  units: 128 # or [rows, cols]
  rule: online # or minibatch, batch
  epochs: null # with no epochs and no sigma, the online rule follows the paper's schedule
  sigma: null # [first, last]
  patches: 200000 # how many to train on, outside the paper's schedule
  distance: euclidean
  output: winner # or soft, triangle, threshold
  threshold: 0.25
  temperature: 1.0
  control: none # or shuffled (units out of order), kmeans, random (patches as prototypes)
  from_run: null # take the fitted maps of this run folder
pyramid:
  levels: 2
  group: 1 # neighboring units to merge; [rows, cols] on a 2-D map
  reduce: share # histograms; or mean, max
  grid: null # [divisions, window, stride]: one grid of windows in place of the pyramid
stack: null # a second level of maps; see exp/cifar_best.yaml
icon: {size: 8, gray: false}
phog: {bins: 10, gray: false}
colors: {bins: 4}
views: # each is [flip, pixels down, pixels right]
  train: [[0, 0, 0]]
  test: [[0, 0, 0]]
svm:
  loss: squared_hinge # or hinge
  C: null # a value or a list; null searches a range on held-out training images
  subsets: 1 # SVMs on disjoint parts of the training set; the paper uses 5
  power: 0.5 # features are raised to this, then standardized
  tolerance: 0.0005 # the proven distance from the minimum, as a share of the objective

# pipeline=autoencoder
corruption:
  method: som
  grid: 7
  threshold: 0.0 # brightness above which a pixel is ink
  rate: 0.3
autoencoder:
  widths: [1000, 1000, 1000]
  activation: relu # or sigmoid, gelu, tanh
  loss: cross_entropy # or squared_error, linear_squared_error
  tied: true
  upper_rates: [0.2, 0.3] # masking for layers 2, 3, ...; the last repeats
  matmul_precision: medium # torch's float32 setting, during training only
pretrain: {epochs: 10, batch_size: 256, optimizer: adamw, lr: 0.002, weight_decay: 0.0, schedule: cycle}
softmax: {epochs: 5, batch_size: 256, optimizer: adamw, lr: 0.01, weight_decay: 0.0, schedule: cycle}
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
  adversarial: 0.0 # the length of a step that each image takes up the loss's gradient

trainer: # Lightning's own; add others with +trainer.NAME=VALUE
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: null # replaces the epochs of every auto-encoder stage
  enable_progress_bar: true

hydra:
  output_subdir: null # Hydra would write there before a finished run could be protected
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}
  callbacks:
    summary:
      _target_: lightning_modules.sweep.Summary
