name: meta-llama/Llama-2-7b-hf
shape:
  _name_or_path: meta-llama/Llama-2-7b-hf
  model_type: llama
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 32000
  max_position_embeddings: 4096
  rope_theta: 10000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  bos_token_id: 1
  eos_token_id: 2
