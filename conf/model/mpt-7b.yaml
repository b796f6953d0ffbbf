# +experiment=mpt-handler adds 8-bit weights and balanced placement.
name: mosaicml/mpt-7b
tokenizer: EleutherAI/gpt-neox-20b
config:
  max_seq_len: 4096  # trained on 2,048, which ALiBi lets it exceed
shape:
  _name_or_path: mosaicml/mpt-7b
  model_type: mpt
  d_model: 4096
  n_heads: 32
  n_layers: 32
  expansion_ratio: 4
  vocab_size: 50432
  max_seq_len: 2048
