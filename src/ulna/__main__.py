"""`python -m ulna` is the `ulna` command."""

from ulna.cli import main

if __name__ == "__main__":
    main()
