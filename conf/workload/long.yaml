prompt_tokens: 4096
new_tokens: 32
