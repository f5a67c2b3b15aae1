seed: 1111
data:
  source: corpus
  tokenizer: whitespace
  lowercase: false
  eos: true
  min_freq: 1
  encoding: utf-8
model:
  kind: transformer_xl
  n_layer: 1
  n_head: 2
  d_model: 16
  d_head: 8
  d_inner: 24
  dropout: 0.0
  dropatt: 0.0
  pre_lnorm: false
  mem_len: 6
  same_length: false
  clamp_len: -1
  d_embed: 16
  cutoffs:
  - 5
  - 12
  div_val: 2
  tied: true
  tie_projs:
  - false
  - true
  - true
  init: normal
  init_std: 0.02
  proj_init_std: 0.01
optimizer:
  kind: adam
  lr: 0.01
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
  mem_len: null
  same_length: null
  clamp_len: null
  max_steps: null
