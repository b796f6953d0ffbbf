name: google/gemma-7b
shape:
  _name_or_path: google/gemma-7b
  model_type: gemma
  hidden_size: 3072
  intermediate_size: 24576
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 256
  vocab_size: 256000
  max_position_embeddings: 8192
