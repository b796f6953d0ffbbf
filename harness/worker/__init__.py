"""What runs in a worker. It imports neither Hydra, pandas nor pyarrow."""
