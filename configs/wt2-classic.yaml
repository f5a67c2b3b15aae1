# A classic two-layer Transformer-XL on WikiText-2. Under ten minutes on two cores.
data:
  source: wikitext-2
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  n_layer: 2
  n_head: 2
  d_model: 128
  d_inner: 384
  dropout: 0.0
  pre_lnorm: true
  mem_len: 64
  cutoffs: [2000, 10000]
  div_val: 2
  proj_init_std: 0.1  # at the classic 0.01, projections this narrow slow the start of learning
optimizer:
  kind: adam
  lr: 3e-3
scheduler:
  kind: cosine
  warmup_step: 150
train:
  batch_size: 16
  bptt: 64
  max_step: 6000
  clip: 0.25
  eval_interval: 1000
