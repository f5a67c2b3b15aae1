# For your own text: lmtrain train --config text.yaml data.source=book.txt
data:
  source: ~  # your text: a file or a directory
  tokenizer: words
  normalize: true
  lines: auto
model:
  kind: transformer_xl
  attention: rotary
  n_layer: 3
  n_head: 2
  d_model: 128
  d_inner: 384
  dropout: 0.0
  edge_dropout: auto
  pre_lnorm: true
  final_norm: true
  mem_len: 64
  copy_len: 1024
  embed_scale: 2
  cutoffs: auto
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
  batch_size: auto
  bptt: 64
  max_step: auto
  average: 0.1
  eval_interval: auto
  early_stop: 3
  clip: 0.25
