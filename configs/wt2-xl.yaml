# A classic four-layer Transformer-XL on WikiText-2, with adaptive embedding and softmax.
data:
  source: wikitext-2
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  n_layer: 4
  n_head: 4
  d_model: 256
  d_head: 64
  d_inner: 1024
  dropout: 0.1
  mem_len: 128
  cutoffs: [2000, 10000]
  div_val: 2
optimizer:
  kind: adam
  lr: 1e-3
scheduler:
  kind: cosine
  warmup_step: 200
train:
  batch_size: 16
  bptt: 128
  max_step: 4000
  clip: 0.25
