"""Finding, reading and writing model files."""
