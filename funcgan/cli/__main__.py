"""`python -m funcgan.cli`, which is also how `torchrun -m` starts the command."""

from funcgan.cli import main

if __name__ == "__main__":
    main()
