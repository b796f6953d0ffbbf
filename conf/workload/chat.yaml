prompt_tokens: 512
new_tokens: 128
