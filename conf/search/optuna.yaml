# @package _global_
# Maximizes the validation accuracy over ranges such as 'som.units=int(interval(32,512))'.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler: {seed: 0}
