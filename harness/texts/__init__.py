"""Built-in English text."""
