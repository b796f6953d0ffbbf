# A shape that no kernel was tuned on, and small enough for a CPU.
name: Qwen/Qwen3-0.6B
shape:
  _name_or_path: Qwen/Qwen3-0.6B
  model_type: qwen3
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  rope_theta: 1000000.0
  tie_word_embeddings: true
