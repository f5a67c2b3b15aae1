# The paper's large Transformer-XL for WikiText-103. For several GPUs.
# Set train.devices, and raise train.batch_chunk until a step fits in memory.
data:
  source: wikitext-103
  tokenizer: whitespace
  eos: true
model:
  kind: transformer_xl
  n_layer: 18
  n_head: 16
  d_model: 1024
  d_head: 64
  d_inner: 4096
  dropout: 0.2
  dropatt: 0.2
  mem_len: 384
  cutoffs: [20000, 40000, 200000]
  div_val: 4
optimizer:
  kind: adam
  lr: 2.5e-4
scheduler:
  kind: cosine
  warmup_step: 16000
train:
  batch_size: 128
  bptt: 384
  max_step: 4000000
  clip: 0.25
  eval_interval: 4000
eval:
  bptt: 128
  mem_len: 1600
  same_length: true
  clamp_len: 1000
