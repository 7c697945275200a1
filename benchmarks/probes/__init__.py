"""Measurements that run inside a worker. These modules may import PyTorch and run native code."""
