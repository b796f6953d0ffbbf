name: HuggingFaceTB/SmolLM2-135M-Instruct
shape:
  _name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  model_type: llama
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  vocab_size: 49152
  max_position_embeddings: 8192
  rope_theta: 100000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: true
  bos_token_id: 1
  eos_token_id: 2
