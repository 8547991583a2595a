"""`python -m lhts_hf`, and so `accelerate launch -m lhts_hf`."""

from .cli.main import main

if __name__ == "__main__":
    main()
