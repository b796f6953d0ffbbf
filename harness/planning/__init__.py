"""From overrides to checked cells, in order. Nothing here imports torch."""
