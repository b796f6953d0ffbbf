batch_size: 64
prompt_tokens: 20
new_tokens: 492
