# The recommended model for Penn Treebank on a CPU. Sized for ten minutes on two cores.
data:
  source: ptb
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  attention: rotary
  n_layer: 4
  n_head: 2
  d_model: 128
  d_inner: 384
  dropout: 0.0
  edge_dropout: 0.1
  word_dropout: 0.05
  pre_lnorm: true
  final_norm: true
  mem_len: 64
  copy_len: 512
  cutoffs: [1000, 3000]
  embed_scale: 2
  init_std: 0.04
  unigram_init: true
optimizer:
  kind: muon
  lr: 0.02
  weight_decay: 0.15
scheduler:
  kind: linear
  warmup_step: 20
train:
  batch_size: 32
  bptt: 64
  max_step: 2800
  clip: 0.25
  eval_interval: 400
