name: meta-llama/Meta-Llama-3-70B
shape:
  _name_or_path: meta-llama/Meta-Llama-3-70B
  model_type: llama
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
  rope_theta: 500000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  bos_token_id: 128000
  eos_token_id: 128001
