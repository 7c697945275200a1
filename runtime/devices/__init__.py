"""The devices that run kernels: this CPU and its threads, and NVIDIA GPUs."""
