"""The GPU benchmark. It makes its models from seeds, so it needs no network."""
