"""Hydra's config files, installed as `harness.conf`."""
