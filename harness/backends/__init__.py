"""Ways of running a model. Each module imports its library only when it prepares a model."""
