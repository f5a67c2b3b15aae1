seed: 1111
data:
  source: corpus
  tokenizer: whitespace
  lowercase: false
  normalize: false
  eos: true
  lines: verbatim
  min_freq: auto
  max_vocab: null
  encoding: utf-8
model:
  kind: transformer_xl
  attention: relative
  n_layer: 1
  n_head: 2
  d_model: 8
  d_head: 4
  d_inner: 8
  dropout: 0.1
  dropatt: 0.0
  pre_lnorm: false
  mem_len: 6
  ext_len: 0
  same_length: false
  clamp_len: -1
  d_embed: 8
  cutoffs:
  - 5
  - 12
  div_val: 2
  tied: true
  tie_projs:
  - false
  - true
  - true
  sample_softmax: 0
  init: normal
  init_std: 0.02
  proj_init_std: 0.01
optimizer:
  kind: sgd
  lr: 0.3
  momentum: 0.9
scheduler:
  kind: cosine
  warmup_step: 0
  eta_min: 0.0
train:
  batch_size: 8
  batch_chunk: 1
  bptt: 8
  varlen: false
  max_step: 8
  epochs: null
  max_minutes: null
  early_stop: null
  init_from: null
  clip: 0.25
  log_interval: 4
  eval_interval: 4
  checkpoint_minutes: 5.0
  tensorboard: false
  prompt: null
  device: cpu
  devices: 1
  gpu0_bsz: null
  precision: auto
  loss_scale: dynamic
  compile: false
eval:
  batch_size: 10
  bptt: null
  mem_len: null
  ext_len: null
  same_length: null
  clamp_len: null
  stride: null
  max_steps: null
