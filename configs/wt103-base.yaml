# The paper's base Transformer-XL for WikiText-103, with 151 million parameters. For a GPU.
data:
  source: wikitext-103
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  n_layer: 16
  n_head: 10
  d_model: 410
  d_head: 41
  d_inner: 2100
  dropout: 0.1
  dropatt: 0.0
  mem_len: 150
  cutoffs: [20000, 40000, 200000]
  div_val: 1
optimizer:
  kind: adam
  lr: 2.5e-4
scheduler:
  kind: cosine
  warmup_step: 0
train:
  batch_size: 60
  bptt: 150
  max_step: 200000
  clip: 0.25
  eval_interval: 4000
eval:
  bptt: 64
  mem_len: 640
  same_length: true
  clamp_len: 400
