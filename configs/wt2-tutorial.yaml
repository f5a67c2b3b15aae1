# The PyTorch tutorial's Transformer on WikiText-2, with the causal mask.
data:
  source: wikitext-2
  tokenizer: basic_english
  eos: false
model:
  kind: transformer
  n_layer: 2
  n_head: 2
  d_model: 200
  d_inner: 200
  dropout: 0.2
  tied: false
  init: uniform
  init_range: 0.1
optimizer:
  kind: sgd
  lr: 5.0
scheduler:
  kind: step
  gamma: 0.95
train:
  batch_size: 20
  bptt: 35
  epochs: 3
  clip: 0.5
  log_interval: 200
eval:
  batch_size: 10
