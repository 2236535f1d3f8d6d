"""`python -m decklog`."""

from decklog.cli.main import main

main()
