# One sequence of 32 + 32 tokens: the schema's defaults.
