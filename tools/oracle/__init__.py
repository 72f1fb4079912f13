"""Generated training scripts, which run under a plain PyTorch loop and under each host."""
