# A larger model for WikiText-2, for up to ten minutes on one GPU.
data:
  source: wikitext-2
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  attention: rotary
  n_layer: 8
  n_head: 6
  d_model: 384
  d_inner: 1152
  dropout: 0.1
  edge_dropout: 0.35
  word_dropout: 0.12
  pre_lnorm: true
  final_norm: true
  mem_len: 256
  copy_len: 4096
  embed_scale: 2
  init_std: 0.025
  unigram_init: true
optimizer:
  kind: muon
  lr: 0.015
  weight_decay: 0.2
scheduler:
  kind: linear
  warmup_step: 100
train:
  batch_size: 32
  bptt: 256
  epochs: 50
  max_minutes: 10
  average: 0.1
  clip: 0.25
  eval_interval: 500
  checkpoint_minutes: 1
