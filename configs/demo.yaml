# A small Transformer-XL on the prose of Python's own help. No download; about a minute.
data:
  source: python-docs
  tokenizer: basic_english
  min_freq: 2
model:
  kind: transformer_xl
  attention: rotary
  n_layer: 2
  n_head: 2
  d_model: 128
  d_inner: 384
  dropout: 0.0
  edge_dropout: 0.45
  segment_dropout: true
  pre_lnorm: true
  final_norm: true
  mem_len: 32
  copy_len: 512
  embed_scale: 2
  init_std: 0.04
  unigram_init: true
optimizer:
  kind: muon
  lr: 0.02
  weight_decay: 0.2
scheduler:
  kind: linear
  warmup_step: 20
train:
  batch_size: 16
  bptt: 32
  max_step: 1250
  average: 0.1
  log_interval: 100
  eval_interval: 250
  prompt: This method is
