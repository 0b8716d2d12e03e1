"""Recipes for the benchmark's model files. Only this package needs PyTorch."""
