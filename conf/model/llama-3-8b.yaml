name: meta-llama/Meta-Llama-3-8B
shape:
  _name_or_path: meta-llama/Meta-Llama-3-8B
  model_type: llama
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
  rope_theta: 500000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  bos_token_id: 128000
  eos_token_id: 128001
