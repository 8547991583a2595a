"""Only the module name that stored runs refer to. The code is in `paper/diffusion`."""
