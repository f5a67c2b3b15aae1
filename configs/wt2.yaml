# The recommended model for WikiText-2 on a CPU. Sized for ten minutes on two cores.
data:
  source: wikitext-2
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  attention: rotary
  n_layer: 5
  n_head: 2
  d_model: 128
  d_inner: 384
  dropout: 0.0
  pre_lnorm: true
  final_norm: true
  mem_len: 64
  copy_len: 2048
  cutoffs: [1000, 3000, 7000, 15000]
  embed_scale: 2
  init_std: 0.04
  unigram_init: true
optimizer:
  kind: muon
  lr: 0.03
  weight_decay: 0.1
scheduler:
  kind: linear
  warmup_step: 20
  decay_share: 1.0
train:
  batch_size: 32
  bptt: 64
  max_step: 2000
  clip: 0.25
  eval_interval: 400
