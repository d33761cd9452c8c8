defaults:
  - _self_
  - override hydra/job_logging: disabled

run: ??? # a finished run's folder
input: ??? # an image, a folder of images at any depth, an .npy or an .npz
output: predictions.csv
features: null # an .npy file for the features, one row for each row of the CSV
device: auto

hydra:
  output_subdir: null
  run:
    dir: .
