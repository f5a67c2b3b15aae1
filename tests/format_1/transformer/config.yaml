seed: 1111
data:
  source: corpus
  tokenizer: whitespace
  lowercase: false
  eos: true
  min_freq: 1
  encoding: utf-8
model:
  kind: transformer
  n_layer: 1
  n_head: 2
  d_model: 16
  d_inner: 24
  dropout: 0.0
  pre_lnorm: false
  d_embed: 16
  cutoffs: []
  div_val: 1
  tied: false
  tie_projs:
  - false
  init: normal
  init_std: 0.02
  proj_init_std: 0.01
optimizer:
  kind: sgd
  lr: 1.0
  momentum: 0.5
scheduler:
  kind: constant
  warmup_step: 0
train:
  batch_size: 8
  bptt: 8
  max_step: 12
  epochs: null
  max_minutes: null
  clip: 0.25
  log_interval: 4
  eval_interval: null
  checkpoint_minutes: 5.0
  device: cpu
eval:
  batch_size: 10
  bptt: null
  max_steps: null
